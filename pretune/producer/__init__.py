"""Read workloads, submit them and follow their progress."""
