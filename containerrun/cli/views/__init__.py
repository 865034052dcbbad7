"""What the commands show: a status in words, a plan, logs, and the live view."""
