"""Copies a run's checkpoint or other files to this machine, for `fetch`."""
