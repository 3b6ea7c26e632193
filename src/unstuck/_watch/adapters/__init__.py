"""The patches of each package, in the process that starts the workers. They import little."""
