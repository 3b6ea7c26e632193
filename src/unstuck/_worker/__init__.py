"""What runs in the keeper and the workers."""
