"""What every way into a program shares: call sites, their routes to plans, and their counts."""
