"""Runs a node's processes on the host itself, or in a container."""
