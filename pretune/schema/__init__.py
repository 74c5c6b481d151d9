"""Problems, targets, plans and records: what they mean, and their bytes."""
