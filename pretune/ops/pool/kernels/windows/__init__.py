"""Pooling over windows of one size."""
