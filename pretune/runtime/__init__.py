"""The lookup executor, and array functions that run on it."""
