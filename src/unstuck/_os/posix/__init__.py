"""Pipes, shared memory and processes on Linux and macOS."""
