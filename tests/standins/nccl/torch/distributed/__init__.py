"""See distributed_c10d.py."""
