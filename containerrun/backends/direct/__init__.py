"""The backend for this machine, and for `hosts` over ssh."""
