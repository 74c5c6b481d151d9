"""The way into code that torch.compile generates: its calls of the libraries become sites."""
