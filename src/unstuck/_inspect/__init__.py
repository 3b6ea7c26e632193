"""The walks over users' objects, whose answer is same, different or unknown."""
