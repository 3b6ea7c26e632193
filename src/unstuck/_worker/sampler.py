"""A thread that looks about 100 times a second at the line that each working thread is on."""

from __future__ import annotations

import _thread
import contextlib
import functools
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import CodeType, FrameType

from unstuck._ipc import slot
from unstuck._ipc.samples import PARTS, Site, Table, TableWriter
from unstuck._os import thread_state
from unstuck._os.stacks import COMPREHENSIONS, origin

_PERIOD = 0.01  # seconds
_LONGEST_PERIOD = 0.25
_BUDGET = 0.005  # of the time in which the process computes or its work is blocked
# With the usual 5 ms, we would get the GIL where the work next releases it, and blame that line
# for the Python code before it.
_SWITCH_INTERVAL = 0.0001
_START_UP, _READING, _COLLATING, _TRANSFER = range(len(PARTS))
_PART_OF = {slot.STARTING: _START_UP, slot.COLLATING: _COLLATING, slot.SENDING: _TRANSFER}
# Frames beyond these files are not the work's: they are the loop's, or inherited at a fork.
_CALLERS = ("lane.py", "program.py", "tasks.py", "loop.py", "loader.py")
_SET_UP = ("become_worker", "begin_epoch", "_open", "_open_lane")


class Target:
    """Make it in the thread that is to be sampled."""

    def __init__(self, fields: slot.Fields, table: Table, is_process: bool = False) -> None:
        self.follow()
        self._fields, self._table, self._writer = fields, table, TableWriter(table)
        self._is_process, self._cpu, self._is_set_up = is_process, time.process_time(), False
        self._position: object = None
        self.site: Site | None = None
        self.part: int | None = None

    def follow(self) -> None:
        """Sample the calling thread from now on."""
        self.ident, self._state = threading.get_ident(), thread_state.ThreadState()

    def locate(self, frame: FrameType | None) -> bool:
        """Note where the thread is, and return whether it has moved."""
        fields, before = self._fields, self._position
        self.part = self.site = None
        if frame and fields.phase != slot.IDLE:
            self.part, self.site = _locate(frame, _PART_OF.get(fields.phase, _READING))
        self._position = fields.ticks, fields.task, self.site
        return self._position != before

    def count(self, seconds: float) -> bool:
        """Add the time to the place that was noted, and return whether work is blocked there."""
        is_blocked = self.part is not None and self._state.is_blocked()
        if self.part is not None:
            self._writer.add(self.part, self.site, seconds, is_blocked)
        if self._is_process and self._table.is_valid():
            before, self._cpu = self._cpu, time.process_time()
            self._is_set_up |= bool(self._fields.ticks or self.part not in (None, _START_UP))
            if self._is_set_up:
                self._table.cpu += self._cpu - before
        return is_blocked


def _locate(innermost: FrameType, part: int) -> tuple[int | None, Site | None]:
    frames: list[FrameType] = []
    frame: FrameType | None = innermost
    while frame and not _calls_the_work(frame.f_code.co_filename):
        frames.append(frame)
        frame = frame.f_back
    if frame is None:
        return None, None
    part = _START_UP if frame.f_code.co_name in _SET_UP else part
    owners = [_owner(each.f_code.co_filename) for each in frames]
    # With no line of the user's, those of the library that the dataset comes from will do.
    owner = "user" if "user" in owners else next(filter(None, reversed(owners)), None)
    own = [index for index, each in enumerate(owners) if each == owner and each]
    # Code from exec(), such as a dataclass's __init__, has no line that one could look up.
    own = [index for index in own if frames[index].f_code.co_filename != "<string>"] or own
    if not own:
        own = [n for n, each in enumerate(frames) if "/torch/" in _path(each.f_code)][:1]
    if not own:
        return part, None
    frame, code = frames[own[0]], frames[own[0]].f_code
    called = frames[own[0] - 1].f_code if own[0] else None
    call = _name(called) if called and not called.co_filename.endswith("collation.py") else ""
    outer = [frames[index] for index in own]
    while len(outer) > 1 and outer[0].f_code.co_name in (*COMPREHENSIONS, "<genexpr>"):
        del outer[0]
    caller = ""
    if len(outer) > 1:
        caller = f"{os.path.basename(outer[1].f_code.co_filename)}:{outer[1].f_lineno}"
    columns = () if call else _columns(code, frame.f_lasti)
    line, function = frame.f_lineno or code.co_firstlineno, outer[0].f_code.co_name
    return part, Site(part, code.co_filename, line, function, call, columns, caller)


def _path(code: CodeType) -> str:
    return code.co_filename.replace("\\", "/")


@functools.lru_cache(maxsize=4096)
def _calls_the_work(file: str) -> bool:
    return origin(file) == "unstuck" and os.path.basename(file) in _CALLERS


@functools.lru_cache(maxsize=4096)
def _owner(file: str) -> str | None:
    """Either "user" or a library's name; None for what only passes the work on."""
    path = file.replace("\\", "/")
    if origin(file) == "library" and "/torch/utils/data/" not in path:
        return path.rpartition("-packages/")[2].partition("/")[0]
    is_generated = path.startswith("<") and path.endswith("internals>")  # as by numpy
    return "user" if origin(file) == "user" and not is_generated else None


def _name(code: CodeType) -> str:
    """As one would call it: `Image.open`, or `Compose.__call__`."""
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    folder, _, file = _path(code).removesuffix(".py").rpartition("/")
    module = (
        folder.rpartition("/")[2] if file == "__init__" else file.strip("<>").rpartition(" ")[2]
    )
    return name if "." in name else f"{module}.{name}"


@functools.lru_cache(maxsize=1024)
def _columns(code: CodeType, offset: int) -> tuple[int, ...]:
    if sys.version_info >= (3, 11) and offset >= 0:
        found = next(itertools.islice(code.co_positions(), offset // 2, None), ())
        return tuple(number for number in found if number is not None)
    return ()


class _Sampler:
    def __init__(self) -> None:
        self.targets: list[Target] = []
        self._is_running = _thread.allocate_lock()
        self._usual_interval: float | None = None
        self._our_interval = 0.0

    def add(self, target: Target) -> None:
        self.targets.append(target)
        # Without the GIL, another thread's frames cannot be read safely.
        if getattr(sys, "_is_gil_enabled", lambda: True)() and self._is_running.acquire(False):
            try:  # The program does not see such a thread in threading.enumerate().
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                self._is_running.release()

    def _run(self) -> None:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        thread_state.name_this_thread(thread_state.SAMPLER_NAME)
        while True:
            try:
                self._sample_while_wanted()
            finally:
                self.restore_interval()
                self._is_running.release()
            # A target that came just now found this thread still running.
            if not (self.targets and self._is_running.acquire(blocking=False)):
                return

    def _sample_while_wanted(self) -> None:
        began = last = moved = time.perf_counter()
        period, has_company, blocked = _PERIOD, False, 0.0
        own_cpu, all_cpu = time.thread_time(), time.process_time()
        for number in itertools.count(1):
            if has_company:  # Threads that compete for the GIL would pay for frequent switches.
                self.restore_interval()
                time.sleep(2 * period)
            self._shorten_interval()
            # The golden ratio spreads the samples, so that they keep step with no loop.
            time.sleep(period * (0.5 + number * 0.618034 % 1))
            if not (targets := self.targets[:]):
                return
            frames, now = sys._current_frames(), time.perf_counter()
            has_company = len(frames) > 2
            moved = now if sum(each.locate(frames.get(each.ident)) for each in targets) else moved
            del frames  # They would keep the work's variables alive.
            blocked += (now - last) * bool(sum(each.count(now - last) for each in targets))
            last, cost = now, (time.thread_time() - own_cpu) / number
            # A worker that has a quarter of a core, as one of too many has, gets fewer samples.
            cost /= min(1.0, max(0.2, (time.process_time() - all_cpu + blocked) / (now - began)))
            affordable = cost / _BUDGET / (1 + 2 * has_company) if number > 10 else 0.0
            period = min(max(_PERIOD, affordable, (now - moved) / 20), _LONGEST_PERIOD)

    def _shorten_interval(self) -> None:
        if self._usual_interval is None:
            self._usual_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(self._usual_interval, _SWITCH_INTERVAL))
            self._our_interval = sys.getswitchinterval()

    def restore_interval(self) -> None:
        usual, self._usual_interval = self._usual_interval, None
        if usual and sys.getswitchinterval() == self._our_interval:
            sys.setswitchinterval(usual + 1e-7)  # It is cut to whole microseconds.


_sampler = _Sampler()


def _forget_parent() -> None:
    global _sampler
    _sampler.restore_interval()
    _sampler = _Sampler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


@contextlib.contextmanager
def sampling(fields: slot.Fields, table: Table, is_process: bool = False) -> Iterator[Target]:
    """Sample the calling thread into `table`, whenever `fields` say that it works."""
    sampler, target = _sampler, Target(fields, table, is_process)
    sampler.add(target)
    try:
        yield target
    finally:
        sampler.targets.remove(target)
