"""Kernels written in Triton. Only compiling one imports Triton: listing and launching do not."""
