"""Reads a rank's log, the progress that it shows, and the metrics that are kept from it."""
