"""The front ends that need no torch."""
