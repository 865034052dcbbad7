"""Runs tasks in Docker containers."""
