"""Joins the decisions of `_core` to real processes."""
