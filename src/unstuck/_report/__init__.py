"""Facts in, text or JSON out."""
