"""`unstuck.map`."""
