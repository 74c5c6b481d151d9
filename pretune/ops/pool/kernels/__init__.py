"""Our own pooling kernels."""
