"""Has the workers of multiprocess's Pool and of loky watched.

These pools keep their own processes, queues and picklers. We wrap each worker's loop, and look at
the workers for as long as the pool's own thread for them runs.
"""
