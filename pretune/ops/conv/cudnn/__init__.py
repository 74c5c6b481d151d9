"""cuDNN's convolutions."""
