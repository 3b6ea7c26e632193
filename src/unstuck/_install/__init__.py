"""Puts stock's own classes on our engine."""
