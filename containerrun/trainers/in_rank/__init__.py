"""Hooks that run in a rank's own Python, as the package containerrun_hooks. They import nothing else of ours.

Every start of Python pays for what start.py loads. So those files import `typing` only for the type checker, and
`functools`, `json`, `re` and their like only where they need them: those would cost more than all the rest.
"""
