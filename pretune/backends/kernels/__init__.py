"""CUDA source for the steps of rewrites, and what the ops' kernels share. Generating it needs no GPU."""
