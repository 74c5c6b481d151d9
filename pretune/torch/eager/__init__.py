"""Serve eager PyTorch programs."""
