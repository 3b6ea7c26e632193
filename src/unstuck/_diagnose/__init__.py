"""Finds out whether a process is working or hung."""
