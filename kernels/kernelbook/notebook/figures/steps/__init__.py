"""A whole training step: when its kernels run, and on which tokens."""
