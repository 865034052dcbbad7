"""One machine's share of a run."""
