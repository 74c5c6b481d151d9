"""Batch, instance, group, layer and RMS norm."""
