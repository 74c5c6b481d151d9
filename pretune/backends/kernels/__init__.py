"""CUDA source for the steps of rewrites and for our own kernels. Generating it needs no GPU."""
