"""The watcher of a whole job: a process beside it, which `unstuck run` starts."""

EXIT_CODE = 124  # of a job that --exit-if-stuck has ended, and of the watchdog that asks for that
APART = "_UNSTUCK_APART"  # holds the command that would install unstuck, if the job has none
ON_STUCK = "_UNSTUCK_ON_STUCK"  # holds that option's command, folder and PYTHON* variables
