"""Measures what limits workers on this machine, and says how to lift it."""
