"""Starts, watches and stops one machine's share of a run."""
