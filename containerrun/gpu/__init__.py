"""Finds, claims and samples GPUs."""
