"""Depthwise convolutions in which a thread takes neighbouring channels."""
