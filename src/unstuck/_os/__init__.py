"""All that differs by platform."""
