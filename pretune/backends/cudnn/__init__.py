"""cuDNN's plans."""
