"""`unstuck.DataLoader`, and all that runs it."""
