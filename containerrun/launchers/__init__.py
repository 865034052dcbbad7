"""Launchers. Each is one way of starting ranks."""
