"""Goes on with a run that exists: after a stop, or with a new driver."""
