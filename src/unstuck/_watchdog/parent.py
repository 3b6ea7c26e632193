"""The launcher as the job's parent: it forwards signals and the exit status.

Only a parent can give the job another exit code, or outlast it as a container's PID 1. The job
stays in our process group, so the terminal and the shell treat it as they would without us.

The launcher becomes `python -m unstuck._watchdog.parent JOB WATCHDOG ADDRESS STRANGER...`, which
sheds half its memory. It comes here with every signal blocked, so none is lost on the way.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys
import time

from unstuck._ipc import watchdog
from unstuck._watchdog import EXIT_CODE

assert sys.platform != "win32"

_GRACE = 5.0  # between SIGTERM and SIGKILL
_LAST_WORDS = 1.0
_SPREAD = 0.05  # A scheduler signals a job's processes one after the other.
# We stop and go on with the job's group, as the shell expects of us.
_NOT_CAUGHT = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
CAUGHT = signal.valid_signals() - _NOT_CAUGHT
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)


def run(job: int, dog: int, address: str, strangers: set[int]) -> int:
    """`strangers` are descendants that are no part of the job, such as a shell's `>(tee)`."""
    signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops what has no handler.
    signal.raise_signal(signal.SIGCHLD)  # The job may have ended already.
    witness, ended = _Witness(), dict[int, int]()
    while job not in ended and ended.get(dog) != EXIT_CODE:
        number = signal.sigwait(CAUGHT)
        if number == signal.SIGCHLD:
            ended.update((pid, code) for pid, code in _reap(job).items() if pid in (job, dog))
        elif not witness.job_has_got(number, job):
            os.kill(job, number)
    witness.end()
    if ended.get(dog) == EXIT_CODE:
        _end_all(strangers)
        return EXIT_CODE
    watchdog.send("reaped", ended[job], address)
    if dog and dog not in ended:
        os.kill(dog, signal.SIGCONT)  # If it was stopped, it would hold the job's stderr for ever.
    deadline = time.monotonic() + _LAST_WORDS
    while dog and dog not in ended and time.monotonic() < deadline:
        time.sleep(0.002)
        ended.update(_reap())
    return _end_as(ended[job])


class _Witness:
    """An idle process in our group. A signal that it has got too was sent to the whole job.

    Nothing else tells the two apart, and many programs give up their clean-up at a second SIGTERM.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._pid = 0
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                reader, self._input = os.pipe()
                # It inherits our mask, so each signal stays pending.
                stdin = [(os.POSIX_SPAWN_DUP2, reader, 0)]
                self._pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=stdin)
                os.close(reader)

    def job_has_got(self, number: int, job: int) -> bool:
        with contextlib.suppress(OSError):
            if os.getpgid(job) != os.getpgrp():
                return False
            if not self._pid:
                with open("/dev/tty", "rb", 0) as terminal:
                    return number in _FROM_KEYS and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
            time.sleep(_SPREAD)
            with open(f"/proc/{self._pid}/status") as status:
                masks = [int(line.split()[1], 16) for line in status if line.startswith("ShdPnd")]
            if masks and masks[0] >> (number - 1) & 1:
                # The sender may have signalled both us and the group, as `timeout` does.
                if sys.platform == "linux":
                    signal.sigtimedwait([number], 0)
                if not masks[0] & sum(1 << (other - 1) for other in signal.sigpending() & CAUGHT):
                    self.end()
                    self._start()
                return True
        return False

    def end(self) -> None:
        if self._pid:
            os.close(self._input)
            with contextlib.suppress(ChildProcessError):  # Somebody has killed it.
                if not os.waitpid(self._pid, os.WNOHANG)[0]:
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)


def _reap(job: int = 0) -> dict[int, int]:
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            pid, status = found
            if not os.WIFSTOPPED(status):
                ended[pid] = os.waitstatus_to_exitcode(status)
            elif pid == job and os.WSTOPSIG(status) == signal.SIGTSTP:
                # It has suspended itself alone, and the shell sees only us.
                os.kill(os.getpid(), signal.SIGTSTP)
    return ended


def descendants() -> set[int]:
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return set()  # This is the usual case at the start, which psutil would slow.
    import psutil

    return {child.pid for child in psutil.Process().children(recursive=True)}


def _end_all(strangers: set[int]) -> None:
    """SIGTERM first, so that launchers and resource trackers can clean up."""

    def signal_all(*numbers: int) -> bool:
        _reap()
        members = descendants() - strangers
        for pid in members:
            for number in numbers:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
        return bool(members)

    signal_all(signal.SIGTERM, signal.SIGCONT)
    for numbers in ((), (signal.SIGKILL,)):
        deadline = time.monotonic() + _GRACE
        while signal_all(*numbers) and time.monotonic() < deadline:
            time.sleep(0.05)


def _end_as(code: int) -> int:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core would replace the job's.
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
        return 128 - code  # PID 1 survives its own signals.
    return code


if __name__ == "__main__":
    _, job, dog, address, *strangers = sys.argv
    os._exit(run(int(job), int(dog), address, set(map(int, strangers))))
