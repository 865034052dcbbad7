"""Defines the commands, shows their results, and turns errors into exit codes."""
