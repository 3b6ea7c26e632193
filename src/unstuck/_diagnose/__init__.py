"""Whether a process is worth waiting for."""
