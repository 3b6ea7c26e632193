"""`StatefulDataLoader`."""
