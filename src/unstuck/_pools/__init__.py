"""The stand-ins for ProcessPoolExecutor and Pool, and the engine that they and map share."""
