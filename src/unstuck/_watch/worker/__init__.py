"""What runs in a watched worker. None of it is on the stack between stock's loop and the work."""
