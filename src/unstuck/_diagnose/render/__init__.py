"""Puts verdicts into words and into JSON."""
