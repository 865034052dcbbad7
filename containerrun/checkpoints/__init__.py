"""Finds a run's checkpoints, chooses one to resume from, and keeps other runs from saving over them."""
