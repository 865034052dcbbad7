"""Runs commands on this machine, or on one that is reached over ssh."""
