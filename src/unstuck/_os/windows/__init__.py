"""Pipes, shared memory and processes on Windows."""
