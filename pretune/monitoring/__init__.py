"""The fleet's state, and its metrics."""
