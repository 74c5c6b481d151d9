"""Tune a family over many sizes: search at a few, time the winners at more, and part the sizes among them."""
