"""All the I/O of a diagnosis. It gives a `Snapshot`."""
