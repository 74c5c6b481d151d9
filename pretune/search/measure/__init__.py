"""Timing, guarded memory, references and ceilings."""
