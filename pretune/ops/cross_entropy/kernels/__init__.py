"""Our own kernels for cross entropy."""
