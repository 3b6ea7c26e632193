"""The ways of running lanes: on processes, on threads, or in the main process."""
