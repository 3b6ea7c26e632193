"""Finds out whether a job is working or hung.

collect/ (all I/O) -> Snapshot (plain data) -> judge/ (pure) -> Report -> render/ (pure)

`watch.py` runs the three steps, and `known.py` is all that they know of other people's code.
"""
