"""The supervised process that runs searches."""
