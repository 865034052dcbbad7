"""Runs a command on another machine: installs this release there, sends the code, and carries the terminal."""
