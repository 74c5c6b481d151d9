"""What tuning gained, as findings, a page or CSV."""
