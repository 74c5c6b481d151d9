"""Find and launch plans, and the array functions that do."""
