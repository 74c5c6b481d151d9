"""cuBLASLt's plans."""
