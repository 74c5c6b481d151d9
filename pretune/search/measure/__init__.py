"""Timing, guarded memory and ceilings."""
