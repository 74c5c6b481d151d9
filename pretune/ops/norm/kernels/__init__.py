"""Our own kernels for norms."""
