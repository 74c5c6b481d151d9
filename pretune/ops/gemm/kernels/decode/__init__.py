"""A few tokens times a weight matrix."""
