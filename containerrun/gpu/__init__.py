"""Finding, claiming and sampling GPUs."""
