"""Front ends that other programs load: pytest's plugin and IPython's extension."""
