"""CUDA source for the steps of rewrites and for our own convolution kernels. Generating it needs no GPU."""
