"""The cross-entropy loss."""
