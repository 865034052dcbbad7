"""Lists, freezes, restores and compares a run's code."""
