"""`unstuck run` puts this folder on PYTHONPATH, so each interpreter of the job starts here.

That includes other environments and Python 2, so the syntax is old.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
sys.path_importer_cache.pop(_here, None)
_ours = sys.modules.pop("sitecustomize")  # Python 2 clears a module once nothing refers to it.


def _let_the_watchdog_read(address=os.environ.get("_UNSTUCK_WATCHDOG", "")):  # noqa: B008
    # type: (str) -> None
    """Yama lets only ancestors read a process, and one more that the process names."""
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

_launcher, _, _environment = os.environ.get("_UNSTUCK_RUN", "").partition(" ")
try:
    if _environment == " ".join([str(sys.hexversion), os.path.realpath(sys.prefix)]):
        sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_here))))
        try:
            import unstuck
        finally:
            sys.path.pop()
        unstuck.install()
        __import__("unstuck._watchdog.in_job", fromlist=["start"]).start()
    elif _launcher == str(os.getpid()) or os.environ.get("UNSTUCK_VERBOSE") == "1":
        sys.stderr.write(
            "unstuck: " + sys.executable + " is left to stock: it is another environment\n"
            "  help: install unstuck there, and start the job with its `python -m unstuck run`\n"
        )
finally:
    # Import the sitecustomize that this file hides. If there is none, `site` ignores the
    # ImportError.
    __import__("sitecustomize")
