"""Decisions as pure state machines: no I/O and no clock."""
