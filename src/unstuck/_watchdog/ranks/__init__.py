"""The ranks of a distributed job: the helper in each, and the watch over all of them."""
