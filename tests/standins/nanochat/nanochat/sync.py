"""The work of the stand-in uv."""

import shlex
import sys
import uuid
from pathlib import Path

from .common import stage

with stage("setup"):
    # Nodes that share the workspace do this at the same moment.
    draft = Path(f".venv/bin/activate.{uuid.uuid4()}")
    draft.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(f'export PATH={shlex.quote(sys.argv[1])}:"$PATH"\n')
    draft.replace(".venv/bin/activate")
