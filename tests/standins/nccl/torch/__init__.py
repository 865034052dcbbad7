"""As much of torch as a rank needs in order to wait as it does under NCCL."""
