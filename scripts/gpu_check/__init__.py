"""What scripts/gpu-check runs. It starts with the standard library alone, so that it can say what is missing."""
