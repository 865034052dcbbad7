"""A run's true status."""
