"""What scripts/bench runs. docs/figures.md gives the method."""
