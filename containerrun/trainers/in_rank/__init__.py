"""Hooks that run in a rank's own Python, as the package containerrun_hooks. They import nothing else of ours."""
