"""Reads faulthandler's dumps, and tells the user's frames from those of libraries."""

from __future__ import annotations

import functools
import linecache
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from unstuck._core.frames import Frame

# SIGURG is ignored by default, so it cannot kill a worker that has no handler for it yet.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")

_HEADER = re.compile(r"(Current thread|Thread|Stack) (0x[0-9a-f]+)?.*\(most recent call first\):")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STDLIB = re.compile(r"/lib(64)?/python\d\.\d+t?/|/python\d+\.zip/|^<frozen ")
_IN_WINDOWS_LIB = re.compile(r"(?:\w:|/)/.*/[Ll]ib/(\w+)")
_PROCESS_FILES = ("/multiprocessing/process.py", "/multiprocess/process.py")
_OURS = re.compile(r"/unstuck/_[\w/]+\.py$")

# Cloudpickle 3.1.3 gives this file name to all code that it sends by value.
_NO_FILE = "<dynamic-code>"
_MOST_SENT = 10_000
_sent: dict[tuple[str, int], CodeType] = {}


def note_sent(code: CodeType) -> None:
    """Remember code that goes to a worker without its file's name."""
    if len(_sent) < _MOST_SENT:
        _sent[code.co_name, code.co_firstlineno] = code


def with_its_file(frame: Frame) -> Frame:
    """Give a worker's frame its file again, if only one file has sent that function and line."""
    if frame.file != _NO_FILE:
        return frame
    files = {
        code.co_filename
        for code in _sent.copy().values()
        if code.co_name == frame.function
        and frame.line in (code.co_firstlineno, *(line for _, _, line in code.co_lines()))
    }
    return Frame(files.pop(), frame.line, frame.function) if len(files) == 1 else frame


def parse_faulthandler(text: str) -> list[Frame]:
    """The current thread's frames, else the main thread's, from the last dump. Innermost first."""
    threads: dict[str, list[Frame]] = {}
    current: list[Frame] | None = None
    frames: list[Frame] = []
    previous = ""
    for line in text.splitlines():
        if header := _HEADER.search(line):
            # A blank line separates the threads of one dump, but nothing separates two dumps.
            if previous or header[2] in threads:
                threads, current = {}, None
            frames = threads[header[2]] = []
            if header[1] != "Thread":
                current = frames
        elif frame := _FRAME.fullmatch(line):
            number = int(frame[2]) if frame[2].isdigit() else 0
            frames.append(Frame(_unescape(frame[1]), number, _unescape(frame[3])))
        previous = line
    # Threads are listed newest first, so the main one is the last.
    return current or frames


def users_frame(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, else of a library other than Python's or ours."""
    candidates = [
        frame for frame in own_frames(frames) if origin(frame.file) in ("user", "library")
    ]
    own = [frame for frame in candidates if origin(frame.file) == "user"]
    # Generated code, such as a Manager's proxies, has no line to show.
    return next(iter([f for f in own if f.file != "<string>"] or own or candidates), None)


def users_running_frame(innermost: FrameType) -> Frame | None:
    """Like users_frame(), for a running thread of this process."""
    stack = traceback.walk_stack(innermost)
    return users_frame(Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in stack)


def own_frames(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """Drop the frames that a forked child inherited from its parent and will never return to.

    A comprehension counts as part of its function, as it does from Python 3.12 on.
    """
    own: list[Frame] = []
    for frame in map(with_its_file, frames):
        if own and own[-1].function in COMPREHENSIONS:
            own[-1] = Frame(own[-1].file, own[-1].line, frame.function)
        else:
            own.append(frame)
        if starts_a_child(frame.file, frame.function):
            break
    return tuple(own)


def starts_a_child(file: str, function: str) -> bool:
    path = file.replace("\\", "/")
    is_stock = function == "_bootstrap" and path.endswith(_PROCESS_FILES)
    return is_stock or (path.endswith("/keeper.py") and origin(file) == "unstuck")


@functools.lru_cache(maxsize=4096)
def origin(file: str) -> str:
    """Classify a file of any interpreter as "unstuck", "library", "stdlib" or "user"."""
    path = file.replace("\\", "/")
    if _OURS.search(path):
        return "unstuck"
    if _INSTALLED.search(path):
        return "library"
    # Windows keeps the standard library in a plain Lib, a name that a project may use too.
    inside = _IN_WINDOWS_LIB.match(path)
    if _STDLIB.search(path) or (inside and inside[1] in sys.stdlib_module_names):
        return "stdlib"
    return "user"


def source_line(frame: Frame) -> str:
    return "".join(source_lines(frame.file)[frame.line - 1 : frame.line]).strip()


def source_lines(file: str) -> list[str]:
    # A foreign process chooses these names, and opening a FIFO would block.
    if os.path.exists(file) and not os.path.isfile(file):
        return []
    try:
        return linecache.getlines(file)
    except (SyntaxError, ValueError):  # The file is not text.
        return []


def _unescape(text: str) -> str:
    """Undo faulthandler's escapes, unless the backslashes are those of an existing Windows path."""
    if os.path.exists(text):
        return text
    return _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), text)
