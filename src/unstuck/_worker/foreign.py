"""Runs the work loop of another package's pool, and notes in a slot what it is doing.

Each worker of loky imports this file as it starts, so it imports little.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import gc
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from unstuck._ipc import slot
from unstuck._os.native import memory
from unstuck._os.stacks import origin
from unstuck._worker import faults

if TYPE_CHECKING:
    from unstuck._wrong_data.pools import TaskProbes

WAITING, MID_MESSAGE = 1, 2
_DEEPEST_WRAPPING = 10
# Dataset.filter and loky's map pass the user's function as the first argument of these.
_RUNNERS = (
    "get_indices_from_mask_function",
    "async_get_indices_from_mask_function",
    "_process_chunk",
)


class TaskNote(ctypes.Structure):
    """What the slot's fields do not say. Only a parent of the same release reads it."""

    _fields_ = (
        ("head", ctypes.c_ubyte * 40),  # the start of the task's pickle
        ("number", ctypes.c_int64),  # loky's number for the task
        ("size", ctypes.c_int64),  # how many items it holds, or 0 if it is a single call
        ("first_row", ctypes.c_int64),  # where its shard of a dataset starts
        ("rows_per_call", ctypes.c_int64),  # 0 if it is no shard
        ("line", ctypes.c_int64),
        ("mailed", ctypes.c_int64),  # how much of the slot's mail area is filled
        ("pipe", ctypes.c_int8),  # WAITING or MID_MESSAGE, while it holds a queue's lock
        ("is_datasets", ctypes.c_bool),  # Datasets notices a death by itself.
        ("prints_crash", ctypes.c_bool),  # whether stock would print faulthandler's dump
        ("is_interrupted", ctypes.c_bool),
        ("has_finished", ctypes.c_bool),  # whether the loop has returned
        ("function", ctypes.c_char * 200),  # empty until the task is unpickled
        ("file", ctypes.c_char * 1100),
    )


class WatchedLoop:
    """The target of a worker's process. It owns the slot's handle until it is run or dropped.

    `context` names the module that knows which process is being spawned.
    """

    def __init__(self, loop: Callable[..., None], handle: Any, context: str = "") -> None:
        self._loop, self._context = loop, context
        self._handle = handle if isinstance(handle, int) else handle.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        spawning = sys.modules[self._context].get_spawning_popen()
        handle = spawning.duplicate_for_child(self._handle)
        return WatchedLoop, (
            self._loop,
            handle if sys.platform == "win32" else spawning.DupFd(handle),
        )

    def __del__(self, close: Callable[[int], None] = memory.close) -> None:
        if self._handle is not None:
            with contextlib.suppress(OSError):
                close(self._handle)

    def __call__(self, tasks: Any, results: Any, *args: Any, **kwargs: Any) -> None:
        handle, self._handle = self._handle, None
        # Only a worker that was forked still has the context, which pickling leaves out.
        recorder = _Recorder(slot.Slot(handle, publish=True), is_forked=bool(self._context))
        note, log = recorder.note, memory.as_descriptor(handle)
        os.set_inheritable(log, False)
        note.prints_crash = faulthandler.is_enabled() or (
            "_enable_faulthandler_if_needed" in self._loop.__globals__
            and "PYTHONFAULTHANDLER" not in os.environ
        )
        faults.prepare_for_faults(log, recorder.fields.owner)
        faulthandler.enable(log, all_threads=note.prints_crash)
        recorder.follow(tasks, results)
        try:
            self._loop(tasks, results, *args, **kwargs)
            note.has_finished = True
        except BaseException as error:
            note.is_interrupted = isinstance(error, KeyboardInterrupt)
            call = "sys.exit" if isinstance(error, SystemExit) else type(error).__name__
            faults.record_exit(log, f"exit: {call}", error)
            raise
        finally:  # A forked worker ends by os._exit, which says nothing about its task.
            os._exit = getattr(os._exit, "__wrapped__", os._exit)


class _Mail:
    """Leaves messages in the slot, for as long as there is room."""

    def __init__(self, area: memoryview, note: TaskNote) -> None:
        self._area, self._note = area, note

    def send(self, message: object) -> None:
        data, start = pickle.dumps(message), self._note.mailed
        if start + len(data) <= len(self._area):
            self._area[start : start + len(data)] = data
            self._note.mailed += len(data)

    post = send

    def flush(self) -> None:
        pass


class _Recorder:
    def __init__(self, worker_slot: slot.Slot, is_forked: bool) -> None:
        self.fields, self.note = worker_slot.fields, TaskNote.from_buffer(worker_slot.spare_area())
        self.fields.pid, self.fields.first_item = os.getpid(), -1
        self._mail, self._is_forked = _Mail(worker_slot.mail_area(), self.note), is_forked
        self._probes: TaskProbes | None = None
        if is_forked:
            gc.freeze()  # The probes tell by this which files are inherited.

    def _start_probe(self, function: Any) -> None:
        # A fresh interpreter inherits no descriptor, and would spend 30 ms on the import.
        if not (self._is_forked or "numpy.random" in sys.modules or "torch" in sys.modules):
            return
        from unstuck._wrong_data.pools import TaskProbes, well_known

        self._probes = self._probes or TaskProbes(self._mail, self._is_forked, well_known())
        self._probes.before(function)

    def follow(self, tasks: Any, results: Any) -> None:
        """Wrap the methods of this process's copies of the two queues."""
        fields, note, head = self.fields, self.note, self.note.head
        get, receive = tasks.get, tasks._reader._recv_bytes
        read: Any
        put, send = results.put, results._writer._send_bytes

        def get_task(*args: Any, **kwargs: Any) -> Any:
            fields.phase = slot.IDLE
            task = get(*args, **kwargs)
            if task is None:
                fields.phase = slot.IDLE
                return None
            note.function = b"?"
            with contextlib.suppress(Exception):  # A task of a form that we do not know just runs.
                task = self._open_tuple(task) if type(task) is tuple else self._open_item(task)
            return task

        def receive_task(*args: Any) -> Any:
            note.pipe = WAITING
            try:
                pickled = receive(*args)
            finally:
                note.pipe = 0
            pickled.seek(0)
            pickled.readinto(head)
            note.function = b""
            note.size = note.rows_per_call = note.is_datasets = 0
            fields.task += 1
            fields.task_ticks, fields.phase = fields.ticks, slot.WORKING
            return pickled

        def read_part(*args: Any) -> Any:
            part = read(*args)
            note.pipe = MID_MESSAGE
            return part

        def put_result(result: Any) -> None:
            if fields.phase == slot.WORKING:
                fields.phase = slot.SENDING
            if self._probes and self._probes.current:
                with contextlib.suppress(Exception):
                    self._probes.after(type(result) is tuple and not result[2][0])
            put(result)
            fields.phase = slot.IDLE

        def send_result(pickled: Any) -> None:
            note.pipe = MID_MESSAGE
            try:
                send(pickled)
            finally:
                note.pipe = 0

        if read := getattr(tasks._reader, "_recv", None):  # Windows reads a message in one go.
            tasks._reader._recv = read_part
        tasks.get, tasks._reader._recv_bytes = get_task, receive_task
        results.put, results._writer._send_bytes = put_result, send_result

    def _open_item(self, item: Any) -> Any:
        """A task of loky's. Joblib's holds a batch of calls, each with a function of its own."""
        self.note.number = item.work_id
        if _is(type(item.fn), "joblib.parallel", "BatchedCalls"):
            self.note.size = len(item.fn.items)
            item.fn.items = self._named(item.fn.items)
        else:
            self.fields.ticks += 1
            self._name(item.fn)
        return item

    def _named(self, calls: list[Any]) -> Iterator[Any]:
        named = None
        for call in self._counted(calls):
            if call[0] is not named:
                with contextlib.suppress(Exception):
                    self._name(named := call[0])
            yield call

    def _open_tuple(self, task: tuple[Any, ...]) -> tuple[Any, ...]:
        """A task of multiprocess's: a call, a chunk of a map, or a job of datasets'."""
        job, index, runner, args, kwargs = task
        function = runner
        if _is(runner, "multiprocess.pool", "mapstar", "starmapstar"):
            ((function, chunk),) = args
            self.note.size, args = len(chunk), ((function, self._counted(chunk)),)
        elif _is(runner, "datasets.utils.py_utils", "_write_generator_to_queue"):
            self.note.is_datasets = True
            queue, steps, options = args
            function = options.get("function", steps)
            if callable(function) and options.get("fn_kwargs"):
                function = functools.partial(function, **options["fn_kwargs"])
            if not self._follow_shard(options):
                args = queue, lambda **given: self._counted(steps(**given)), options
        else:
            self.fields.ticks += 1
        self._name(function)
        return job, index, runner, args, kwargs

    def _follow_shard(self, options: dict[str, Any]) -> bool:
        """Count the calls of Dataset.map's function. The fingerprint was made in the parent."""
        function, fields, note = options.get("function"), self.fields, self.note
        if function is None or inspect.iscoroutinefunction(function):
            return False

        def counted(*args: Any, **kwargs: Any) -> Any:
            fields.ticks += 1
            result = function(*args, **kwargs)
            if self._probes and self._probes.current:
                self._probes.after_item()
            return result

        note.size, note.first_row = len(options["shard"]), options["offset"]
        batch = options["batch_size"] if options["batched"] else 1
        note.rows_per_call = batch if batch and batch > 0 else note.size
        options["function"] = counted
        return True

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.fields.ticks += 1
            yield item
            if self._probes and self._probes.current:
                self._probes.after_item()

    def _name(self, function: Any) -> None:
        whole, users = function, None  # the user's outermost function, with what is bound to it
        for _ in range(_DEEPEST_WRAPPING):
            if users is None and _is_users(function):
                users = whole
            if (inner := _wrapped_by(function)) is None:
                break
            is_partial = type(function) is functools.partial and inner is function.func
            is_bound = is_partial or inspect.ismethod(function)
            function, whole = inner, whole if is_bound else inner
        code = function.__code__ if inspect.isfunction(function) else None
        has_name = code or inspect.isroutine(function) or isinstance(function, type)
        name = (function if has_name else type(function)).__qualname__
        note = self.note
        note.file = os.fsencode(code.co_filename)[-1099:] if code else b""
        note.line = code.co_firstlineno if code else 0
        note.function = name.rpartition("<locals>.")[2].encode(errors="replace")[:199]
        if self._probes:
            self._probes.current = None
        if users is not None:
            self._start_probe(users)


def _is_users(function: Any) -> bool:
    if not inspect.isfunction(function):
        function = inspect.getattr_static(type(function), "__call__", None)
    return inspect.isfunction(function) and origin(function.__code__.co_filename) == "user"


def _is(thing: Any, module: str, *names: str) -> bool:
    members = getattr(sys.modules.get(module), "__dict__", {})
    return any(thing is members.get(name) for name in names)


def _wrapped_by(function: Any) -> Any:
    """The user's function inside a wrapper. This runs no `__getattr__` of the user's."""
    if isinstance(function, functools.partial):
        is_runner = inspect.isfunction(function.func) and function.func.__name__ in _RUNNERS
        return function.args[0] if is_runner and function.args else function.func
    if inspect.ismethod(function):
        return function.__func__
    if not inspect.isfunction(function):
        return inspect.getattr_static(function, "__wrapped__", None)
    if function.__closure__ and function.__module__ == "pathos.helpers.mp_helper":
        return function.__closure__[0].cell_contents
    return vars(function).get("__wrapped__")
