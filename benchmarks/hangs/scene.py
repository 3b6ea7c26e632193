"""What every case imports: the loop that repeats it, and faulthandler's signal."""

import faulthandler
import os
import signal
import time

CONTROL = os.environ.get("CONTROL") == "1"
SERVER = os.environ.get("SERVER", "")


def _arm():
    # A process that never came here ignores SIGURG. Each has a file, so dumps do not mingle.
    descriptor = os.open(f"{os.getpid()}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(signal.SIGURG, descriptor)


def play(main, once=False):
    """Calls `main` over and over: a race is lost in the end, and a control lives to be asked."""
    print("begun", flush=True)
    for turn in range(1 if once else 1000):
        main()
        print("finished", turn, flush=True)
        time.sleep(0.5)


_arm()
os.register_at_fork(after_in_child=_arm)
