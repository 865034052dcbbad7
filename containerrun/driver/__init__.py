"""The driver: the one detached process that takes a run through its attempts."""
