"""Our own convolution kernels."""
