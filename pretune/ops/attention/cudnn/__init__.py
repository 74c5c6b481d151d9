"""cuDNN's attention."""
