"""Launchers. Each knows one kind of trainer: its argv, its traps and its checkpoints."""
