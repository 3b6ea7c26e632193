"""Notes the task and the item that a pool's worker is on."""

from __future__ import annotations

import collections
import faulthandler
import functools
import inspect
import os
import sys
import time
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from unstuck._ipc.slot import IDLE, SENDING, STARTING, WORKING
from unstuck._os.stacks import origin
from unstuck._watch.hooks import FIRST_ITEM
from unstuck._watch.shield import hide_our_frames, shielded
from unstuck._worker import faults

if TYPE_CHECKING:
    from unstuck._watch.worker.own_slot import OwnSlot
    from unstuck._wrong_data.pools import TaskProbes

_DEEPEST_WRAPPING = 10
_SLOW_SENDING = 0.001  # seconds, above which it is worth a mark on the timeline
# Dataset.filter passes the user's function as the first argument of these.
_RUNNERS = "get_indices_from_mask_function", "async_get_indices_from_mask_function"
_LOKYS_DUMP = "_enable_faulthandler_if_needed"


class TaskRecorder:
    """`stock` holds the globals of the work loop."""

    def __init__(self, own: OwnSlot, is_forked: bool, stock: dict[str, Any]) -> None:
        self._own, self._fields, self._note = own, own.fields, own.note
        self._is_forked, self._stock = is_forked, stock
        runners = (stock.get(name) for name in ("mapstar", "starmapstar", "_process_chunk"))
        # A replacement of the program's may do more with a chunk than iterate over it.
        self._runners = [f for f in runners if getattr(f, "__globals__", None) is stock]
        self._probes: TaskProbes | None = None
        self._named: object = None  # the last function, if it needs no more looking at
        self._name = b""
        self._began = 0.0

    def follow(self, arguments: dict[str, Any]) -> None:
        """Wrap the methods of this process's copies of the queues, and change the arguments."""
        own, fields, note = self._own, self._fields, self._note
        # Loky has a crash dumped to stderr. Faulthandler has one file, so the parent prints it.
        if _LOKYS_DUMP in self._stock and "PYTHONFAULTHANDLER" not in os.environ:
            note.relays_crash = not faulthandler.is_enabled()
            self._stock[_LOKYS_DUMP] = lambda: None
        faults.record_faults(own.log)
        tasks, results = list(arguments.values())[:2]
        get, put, is_timed = tasks.get, results.put, note.is_sampled or own.track
        receive: Any = getattr(getattr(tasks, "_reader", None), "_recv_bytes", None)

        def get_task(*args: Any, **kwargs: Any) -> Any:
            if fields.phase == STARTING:
                own.note_ready()
            fields.phase = IDLE
            try:
                task = get(*args, **kwargs)
            except BaseException as error:
                # A Pool's worker takes an OSError here for the end of its work, and says nothing.
                if fields.phase == WORKING:
                    own.note_error(error, is_unpickling=True)
                hide_our_frames(error)
                raise
            if task is None:
                fields.phase = IDLE
                return None
            fields.task += 1
            fields.task_ticks, fields.phase = fields.ticks, WORKING
            note.size = note.rows_per_call = note.is_datasets = 0
            with shielded:  # A task of a form that we do not know just runs.
                task = self._open_tuple(task) if type(task) is tuple else self._open_call(task)
            if is_timed:
                self._began = time.perf_counter()
            return task

        def receive_task(*args: Any) -> Any:
            note.is_reading = True
            try:
                pickled = receive(*args)
            finally:
                note.is_reading = False
            note.function, fields.phase = b"", WORKING
            return pickled

        def put_result(result: Any) -> None:
            if fields.phase == WORKING:
                fields.phase = SENDING
            if self._probes and self._probes.current:
                with shielded:
                    self._probes.after(_has_failed(result))
            # Once the last result is out, a Pool may end this worker at any moment.
            began, self._began = self._began, 0.0
            if began:
                with shielded:
                    self._time_task(began)
            try:
                put(result)
            except BaseException as error:
                hide_our_frames(error)
                raise
            if began:
                with shielded:
                    self._time_sending(began)
            fields.phase = IDLE

        tasks.get, results.put = get_task, put_result
        if receive:
            tasks._reader._recv_bytes = receive_task
        if arguments.get("initializer") is not None:
            arguments["initializer"] = own.noting_errors(arguments["initializer"])

    def _time_task(self, began: float) -> None:
        fields, ended = self._fields, self._add_time(began, since=began)
        if track := self._own.track:
            items = {"first": fields.first_item, "items": fields.ticks - fields.task_ticks}
            track.write(track.span("task", began, ended, **items))

    def _time_sending(self, began: float) -> None:
        since = self._note.last_ended
        ended = self._add_time(began, since)
        if (track := self._own.track) and ended - since > _SLOW_SENDING:
            track.write(track.span("transfer", since, ended))

    def _add_time(self, began: float, since: float) -> float:
        """Add the time from `since` until now to the task that `began`. Returns now."""
        note, now = self._note, time.perf_counter()
        note.first_began, note.last_ended = note.first_began or began, now
        note.longest = max(note.longest, now - began)
        self._fields.read_ns += int((now - since) * 1e9)
        return now

    def _open_call(self, call: Any) -> Any:
        """A task of an executor's: a call, a chunk of a map, or a batch of joblib's calls."""
        function, fields, note = call.fn, self._fields, self._note
        note.task, fields.first_item = call.work_id, vars(call).get(FIRST_ITEM, -1)
        if type(function) is functools.partial and function.func in self._runners:
            (function,), (chunk,) = function.args, call.args
            note.size, call.args = len(chunk), (self._counted(chunk),)
        elif _is(type(function), "joblib.parallel", "BatchedCalls"):
            note.size, function.items = len(function.items), self._named_calls(function.items)
            return call
        else:
            fields.ticks += 1
        self._note_function(function)
        return call

    def _named_calls(self, calls: list[Any]) -> Iterator[Any]:
        for call in self._counted(calls):
            with shielded:
                self._note_function(call[0])
            yield call

    def _open_tuple(self, task: tuple[Any, ...]) -> tuple[Any, ...]:
        """A task of a Pool's: a call, a chunk of a map, or a job of datasets'."""
        job, index, runner, args, kwargs = task
        function, fields = runner, self._fields
        whole = args.maxlen if type(args) is collections.deque else None
        fields.first_item = index if index or whole else -1
        if type(runner) is not types.FunctionType:
            fields.ticks += 1
        elif runner in self._runners:
            ((function, chunk),) = args
            self._note.size, args = len(chunk), ((function, self._counted(chunk)),)
            fields.first_item = index * (whole or len(chunk))
        elif runner.__name__ == "_write_generator_to_queue" and "datasets" in sys.modules:
            function, args = self._open_shard(*args)
        else:
            fields.ticks += 1
        self._note_function(function)
        return job, index, runner, args, kwargs

    def _open_shard(self, queue: Any, steps: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """Count the calls of Dataset.map's function. The fingerprint was made in the parent."""
        function, fields, note = options.get("function"), self._fields, self._note
        note.is_datasets, named = True, function or steps
        note.has_a_bar = sys.modules["datasets"].is_progress_bar_enabled()
        if function and options.get("fn_kwargs"):
            named = functools.partial(function, **options["fn_kwargs"])
        if function is None or inspect.iscoroutinefunction(function):
            return named, (queue, lambda **given: self._counted(steps(**given)), options)

        def counted(*args: Any, **kwargs: Any) -> Any:
            fields.ticks += 1
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise
            self._after_item()
            return result

        note.size, fields.first_item = len(options["shard"]), options["offset"]
        batch = options["batch_size"] if options["batched"] else 1
        note.rows_per_call = batch if batch and batch > 0 else note.size
        options["function"] = counted
        return named, (queue, steps, options)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        ticks = self._fields.ticks_view()
        numbered = enumerate(items, ticks[0] + 1)
        for ticks[0], item in numbered:
            yield item
            if not self._after_item():
                break
        for ticks[0], item in numbered:
            yield item

    def _after_item(self) -> bool:
        """Returns whether there is still something to look at after each item."""
        if not (self._probes and self._probes.current):
            return False
        with shielded:
            self._probes.after_item()
        return True

    def _note_function(self, function: Any) -> None:
        note = self._note
        if function is self._named:
            note.function = self._name
            return
        given, whole, users = function, function, None  # the user's, with what is bound to it
        for _ in range(_DEEPEST_WRAPPING):
            if users is None and _is_users(function):
                users = whole
            if (inner := _wrapped_by(function)) is None:
                break
            is_partial = type(function) is functools.partial and inner is function.func
            is_bound = is_partial or type(function) is types.MethodType
            function, whole = inner, whole if is_bound else inner
        code = function.__code__ if type(function) is types.FunctionType else None
        is_native = type(function) in (types.BuiltinFunctionType, types.MethodDescriptorType, type)
        name = (function if code or is_native else type(function)).__qualname__
        note.file = os.fsencode(code.co_filename)[-499:] if code else b""
        note.line = code.co_firstlineno if code else 0
        self._name = name.rpartition("<locals>.")[2].encode(errors="replace")[:119]
        note.function = self._name
        if self._probes:
            self._probes.current = None
        if users is not None:
            self._start_probe(users)
        # Only what its module holds anyway may be kept.
        home = sys.modules.get(given.__module__) if code and given is function else None
        is_global = getattr(home, "__dict__", {}).get(name) is given
        is_settled = not (self._probes and self._probes.current)
        self._named = given if is_global and is_settled else None

    def _start_probe(self, function: Any) -> None:
        # A fresh interpreter inherits no descriptor, and would spend 30 ms on the import.
        if self._is_forked or "numpy.random" in sys.modules or "torch" in sys.modules:
            if self._probes is None:
                from unstuck._wrong_data.pools import TaskProbes, well_known

                self._probes = TaskProbes(self._own, self._is_forked, well_known())
            self._probes.before(function)


def _has_failed(result: Any) -> bool:
    if type(result) is tuple:
        return not result[2][0]
    return getattr(result, "exception", None) is not None


def _is_users(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        function = next(
            (vars(k)["__call__"] for k in type(function).__mro__ if "__call__" in vars(k)), None
        )
    return type(function) is types.FunctionType and origin(function.__code__.co_filename) == "user"


def _is(thing: Any, module: str, name: str) -> bool:
    return thing is getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _wrapped_by(function: Any) -> Any:
    """The user's function inside a wrapper. This runs no `__getattr__` of the user's."""
    kind = type(function)
    if issubclass(kind, functools.partial):
        is_runner = type(function.func) is types.FunctionType and function.func.__name__ in _RUNNERS
        return function.args[0] if is_runner and function.args else function.func
    if kind is types.MethodType:
        return function.__func__
    if kind is types.BuiltinFunctionType:
        return None
    if kind is not types.FunctionType:
        return inspect.getattr_static(function, "__wrapped__", None)
    if function.__closure__ and function.__module__ == "pathos.helpers.mp_helper":
        return function.__closure__[0].cell_contents
    return vars(function).get("__wrapped__")
