"""Where a job runs (machines, transports) and in what (runtimes)."""
