"""What crosses between processes: messages, pickles, the arena and progress slots."""
