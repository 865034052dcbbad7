"""The run directory and the index of runs: the whole record, in plain files."""
