"""Completes a run that has ended: its record, promotion, hooks and `keep`."""
