"""Start a job that hangs, ask `unstuck why` about it, and end it. It needs no torch."""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import psutil

JOB = Path(__file__).parent / "jobs" / "unread_pipe.py"


def main():
    print(f"$ python {JOB.name} &", flush=True)
    with psutil.Popen([sys.executable, JOB], stderr=subprocess.PIPE) as job:
        job.stderr.readline()  # Its child has started.
        family = [job, *job.children(recursive=True)]
        try:
            while psutil.LINUX and any(p.status() != psutil.STATUS_SLEEPING for p in family):
                time.sleep(0.05)
            print(f"$ unstuck why {job.pid}", flush=True)
            # In this process it needs no sudo on Ubuntu, which lets a parent read its children.
            sys.argv = ["unstuck", "why", str(job.pid)]
            runpy.run_module("unstuck", run_name="__main__")
        finally:
            for process in family:
                process.suspend()  # Otherwise one would notice the end of the other.
            for process in family:
                process.kill()


if __name__ == "__main__":
    main()
