"""Places a run on this machine, or on `hosts` over ssh."""
