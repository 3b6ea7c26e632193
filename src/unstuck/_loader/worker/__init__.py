"""What runs a lane, wherever that is."""
