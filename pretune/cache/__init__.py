"""Plans, misses and known targets in Redis, and snapshot files."""
