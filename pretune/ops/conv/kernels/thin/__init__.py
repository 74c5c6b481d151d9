"""Convolutions of few channels, on tensor cores."""
