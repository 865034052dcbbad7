"""Places a run on Kubernetes, as one Job whose pods talk through files on a shared volume."""
