"""Places a run: directly on machines, or on a cluster. Each way has a folder."""
