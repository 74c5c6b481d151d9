"""Our own resizing kernels."""
