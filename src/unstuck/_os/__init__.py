"""The code that differs by platform."""
