"""Gives the user a terminal, for `shell`, `exec` and `debug`."""
