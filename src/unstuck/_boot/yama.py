"""Lets the watchdog read this interpreter and its forks, where Yama allows that to ancestors only.

Interpreters without unstuck run this file too, and Python 2 among them, so the syntax is old.
"""

import os


def _let_the_watchdog_read(address=os.environ.get("_UNSTUCK_WATCHDOG", "")):  # noqa: B008
    # type: (str) -> None
    try:
        pid, descriptor, inode = address.split()
        # The pid may be another process's by now.
        if os.readlink("/proc/" + pid + "/fd/" + descriptor) == "pipe:[" + inode + "]":
            native = __import__("_ctypes")  # ctypes itself would import much more.
            prctl = native.dlsym(native.dlopen(None), "prctl")
            native.call_function(prctl, (0x59616D61, int(pid), 0, 0, 0))  # PR_SET_PTRACER
    except Exception:
        pass


if "_UNSTUCK_WATCHDOG" in os.environ and os.path.exists("/proc/sys/kernel/yama"):
    _let_the_watchdog_read()
    if hasattr(os, "register_at_fork"):  # A fork does not inherit the leave.
        os.register_at_fork(after_in_child=_let_the_watchdog_read)
