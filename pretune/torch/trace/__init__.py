"""List the problems that a model poses."""
