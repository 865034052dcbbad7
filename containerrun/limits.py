"""Limits, set well above real use, so that absurd input is refused quickly."""

CONFIG_BYTES = 1 << 20
EXTENDS_DEPTH = 32
PLACEHOLDER_DEPTH = 32
EXPRESSION_CHARACTERS = 1000
VALUE_BYTES = 100_000  # Linux takes at most 128 KiB in one argument or variable
NAME_CHARACTERS = 64
RANKS_PER_NODE = 1024
RANKS = 16_384
TRIALS = 1000
SHARDS = 2_000_000
SNAPSHOT_BYTES = 256 << 20
SNAPSHOT_FILES = 50_000
UNTRACKED_BYTES = 1 << 20  # a larger file that git does not track is linked, not copied
LOG_LINE_BYTES = 1 << 16  # longer lines are stored whole, and cut where they are parsed or quoted
