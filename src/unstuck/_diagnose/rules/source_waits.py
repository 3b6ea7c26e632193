"""Guesses what a thread waits for from its Python stack, on systems that do not say."""

from __future__ import annotations

import re

from unstuck._core.frames import Stack
from unstuck._diagnose.rules.samples import Wait, WaitKind

_BY_FILE: dict[str, WaitKind] = {
    "threading.py": "lock",
    "multiprocessing/synchronize.py": "shared lock",
    "multiprocessing/connection.py": "pipe",
    "multiprocessing/popen_fork.py": "child",
    "multiprocessing/popen_spawn_win32.py": "child",
    "subprocess.py": "child",
    "socket.py": "socket",
    "ssl.py": "socket",
    "selectors.py": "events",
    "asyncio/windows_events.py": "events",
}
_BY_CALL: dict[str, WaitKind] = {
    r"\bsleep\(": "sleep",
    r"\.acquire\(|^with .*(?i:lock)\w*:": "lock",
    r"\.(recv|recv_into|recvfrom|sendall|connect)\(": "socket",
    r"\binput\(|\bstdin\.read": "terminal",
    r"\bos\.(system|wait|waitpid)\(": "child",
}


def guess_wait(stack: Stack, innermost_line: str) -> Wait | None:
    kinds = [kind for file, kind in _BY_FILE.items() if stack.is_at(file)]
    kinds += [kind for call, kind in _BY_CALL.items() if re.search(call, innermost_line)]
    return Wait(kinds[0], guessed=True) if kinds else None
