"""Our own kernels for matrix products."""
