"""Makes the standard pools and torch's DataLoader run on our engine."""
