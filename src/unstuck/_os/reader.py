"""Lets a program's own watchdog read this interpreter and its forks, which Yama would forbid.

`unstuck.pth` imports this in each child of such a program.
"""

import os
import sys


def _allow(pid: str = os.environ.get("_UNSTUCK_READER", "")) -> None:
    try:
        with open(f"/proc/{int(pid)}/cmdline", "rb") as command:
            if b"\0unstuck._watchdog" not in command.read():
                return  # The pid is another process's by now.
        native = __import__("_ctypes")  # ctypes itself would import much more.
    except (OSError, ValueError, ImportError):
        return
    prctl = native.dlsym(native.dlopen(None), "prctl")
    native.call_function(prctl, (0x59616D61, int(pid), 0, 0, 0))  # PR_SET_PTRACER


if sys.platform == "linux":
    _allow()
    os.register_at_fork(after_in_child=_allow)
