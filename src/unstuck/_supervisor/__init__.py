"""Starts, watches and ends worker processes, from the parent's side."""
