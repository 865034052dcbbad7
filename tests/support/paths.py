"""Where things are."""

import functools
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TESTBED = CHECKOUT / "scripts/testbed/testbed"
VENV_BIN = Path(sys.executable).parent
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@functools.cache
def provide(name: str) -> Path:
    """A cached thing from scripts/testbed/provide, made first if need be."""
    return Path(subprocess.check_output([TESTBED.with_name("provide"), name], text=True).strip())
