"""Starts the trials of a sweep."""
