"""Integrates a heat equation in a `while` loop over time."""

import numpy

grid = numpy.random.rand(400, 400)
t, dt, end = 0.0, 0.001, 40.0
while t < end:
    around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    grid[1:-1, 1:-1] += 0.2 * (around - 4 * grid[1:-1, 1:-1])
    t += dt
print(grid.std())
