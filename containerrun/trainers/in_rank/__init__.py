"""Hooks that run in a rank's own Python, as the package containerrun_hooks. They import nothing else of ours.

Every start of Python pays for what start.py loads. So those files import `typing` only for the type checker, and
`json`, `re` and `signal` only where they need them: these four would cost more than all the rest.
"""
