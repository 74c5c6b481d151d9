"""List, build and launch plans."""
