"""Serve the layers of torch.nn before their calls reach the dispatcher, whose overrides cost every call."""
