"""From a config to one immutable plan, and from a plan to each argv."""
