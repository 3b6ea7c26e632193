"""The watcher of a whole job: a process beside it, which `unstuck run` starts."""

EXIT_CODE = 124  # of a job that --exit-if-stuck has ended, and of the watchdog that asks for that
