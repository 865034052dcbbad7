"""runs.toml: its keys, loading and merging, and placeholders."""
