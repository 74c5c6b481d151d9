"""Serve scaled_dot_product_attention, above autograd: a plan holds both passes, and the graph remembers which."""
