"""The `docker` runtime."""
