"""This platform's pipes, shared memory and processes, under one set of names."""

import sys

if sys.platform == "win32":
    from unstuck._os.windows import memory, pipes, processes
else:
    from unstuck._os.posix import memory, pipes, processes

__all__ = ["memory", "pipes", "processes"]
