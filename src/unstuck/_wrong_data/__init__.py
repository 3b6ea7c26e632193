"""Gathers and judges evidence that the workers of a loader or pool give wrong data."""
