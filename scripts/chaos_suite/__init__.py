"""What scripts/chaos runs. docs/figures.md gives the method."""
