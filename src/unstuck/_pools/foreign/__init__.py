"""Watches the workers that the pools of other packages start and serve by themselves."""
