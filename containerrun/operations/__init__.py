"""Carries out the commands, with no printing and no backend's name."""
