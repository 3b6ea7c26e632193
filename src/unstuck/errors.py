"""What unstuck raises."""


class Error(Exception):
    """The base of every error that unstuck itself raises."""
