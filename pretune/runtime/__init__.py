"""The lookup ladder, and array functions that run on it."""
