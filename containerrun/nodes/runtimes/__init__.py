"""What a node's processes run in: the host itself, or a container."""
