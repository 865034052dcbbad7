"""Knows llm.c's flags, files and log lines, and checks a run of it."""
