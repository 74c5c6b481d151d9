"""All that computes or checks each op, and the building of any op's plans."""
