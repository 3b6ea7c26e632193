"""Puts a `Report` into words and into JSON."""
