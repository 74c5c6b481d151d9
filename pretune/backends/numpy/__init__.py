"""The cpu target."""
