"""Hands this process's place to another program: its streams, signals and exit code."""

from __future__ import annotations

import signal
import sys

if sys.platform == "win32":
    import contextlib
    import ctypes
    import subprocess

    from unstuck._os.windows import api

    def become(command: list[str]) -> int:
        """Windows has no exec, so wait for it, and let it end if we are ended."""
        for number in (signal.SIGINT, signal.SIGBREAK):  # the console tells the program too
            signal.signal(number, lambda *_: None)
        job = api.create_job(api.SILENT_BREAKAWAY_OK)  # its children are not ours to end
        program = subprocess.Popen(command, close_fds=False)
        with contextlib.suppress(PermissionError):  # it has ended already
            api.AssignProcessToJobObject(job, program._handle)  # type: ignore[attr-defined]
        return ctypes.c_int32(program.wait()).value  # sys.exit() takes an NTSTATUS only as signed

else:
    import os

    def become(command: list[str]) -> int:
        for number in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # Python ignores these; exec would keep that
            signal.signal(number, signal.SIG_DFL)
        os.execv(command[0], command)
