"""A frozen entry point: the drivers of live jobs start it by this name, whichever release they are."""

import sys

from containerrun.backends.slurm.node_agent import main

if __name__ == "__main__":
    main(*sys.argv[1:])
