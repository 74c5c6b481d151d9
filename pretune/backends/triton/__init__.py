"""Kernels written in Triton, with those of rewrites' steps. Only compiling one imports Triton."""
