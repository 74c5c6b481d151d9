"""Find the best plan for a problem: list, screen, verify, final, select. It knows no queue and no Redis."""
