"""Reading what the ranks wrote: checkpoints, progress, and who is to blame for a failure."""
