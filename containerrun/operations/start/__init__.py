"""Plans, checks, records and submits a run."""
