"""Words notices, and delivers them as text or JSON."""
