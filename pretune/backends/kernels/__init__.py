"""What the ops' own kernels share, and the CUDA templates' plumbing. Generating a source needs no GPU."""
