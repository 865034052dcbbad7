"""Keeps the whole record in plain files: the run directories and the index of runs."""
