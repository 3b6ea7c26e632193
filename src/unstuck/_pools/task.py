"""One call for a pool to make, and the errors that it can end in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unstuck._ipc import blame
from unstuck._ipc.failure import Failure, RemoteTraceback
from unstuck._ipc.parcel import Packed
from unstuck._ipc.protocol import Call, RunChunk, Stage
from unstuck._pools import messages
from unstuck._report.output import paragraph
from unstuck._supervisor.surroundings import Surroundings
from unstuck._worker import tasks
from unstuck.errors import RemoteError, TransferError


class Task:
    """Each front end has a subclass. succeed() and fail() are called with no lock held."""

    __slots__ = (
        *("attempts", "function_name", "handles", "item", "number", "packed"),
        *("request", "result_size", "serial", "size", "weight"),
    )
    kind: type[Call | RunChunk] = Call
    has_callback = False  # whether succeed() and fail() must stay off the pool's thread
    stocks_words: tuple[str, ...] = ()  # what stock says when a worker dies, which alerts match
    surroundings: Surroundings | None = None  # for a worker that is started for this task

    def __init__(self, request: Any) -> None:
        self.request = request  # for a Call: the function, the arguments and the keywords
        self.number = self.serial = self.attempts = self.size = self.result_size = self.weight = 0
        self.item = -1  # its place in the input, if it is one item of a map
        self.function_name = b""  # If this is set, `packed` leaves the function out.
        self.packed: Packed | None = None
        self.handles: Sequence[Any] = ()  # descriptors that its pickle hands over, once

    def is_cancelled(self) -> bool:
        return False

    def succeed(self, value: Any, seconds: float) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException, offset: int | None = None) -> None:
        """`offset` is the item of a chunk that its worker was on when it was ended."""
        raise NotImplementedError

    def raised(self, failure: Failure) -> BaseException:
        return failure.rebuild()

    def rows(self) -> int | None:
        """How many items it holds, if it is a chunk."""
        return len(self.request[1][1]) if self.request[0] is tasks.run_all else None

    def function(self) -> Any:
        return self.request[1][0] if self.request[0] is tasks.run_all else self.request[0]

    def describe(self, offset: int = -1) -> str:
        name, rows = messages.name_of(self.function()), self.rows()
        first = self.item if rows is None else self.request[1][3]
        if first < 0:
            return f"on task {self.number} ({name})"
        if rows and rows > 1 and offset < 0:
            return f"on items {first} to {first + rows - 1} ({name})"
        return f"on item {first + max(0, offset)} ({name})"

    def drop_arguments(self) -> None:
        """Free the arguments, and keep only what describe() needs."""
        function, arguments, _ = self.request
        is_chunk = function is tasks.run_all
        outline = (arguments[0], range(len(arguments[1])), *arguments[2:]) if is_chunk else ()
        self.request = function, outline, None

    def blamed(self) -> tuple[object, str]:
        """What to search for the part that will not pickle, and its name."""
        function, arguments, keywords = self.request
        if function is tasks.run_all:
            return _Parts(function=arguments[0], chunk=arguments[1]), ""
        return _Parts(function=function, args=arguments, kwargs=keywords), ""

    def unsendable(self, error: BaseException) -> BaseException:
        if isinstance(error, TransferError) or not isinstance(error, blame.REFUSALS):
            return error
        refusal = blame.refusal(error, *self.blamed())
        refusal.__cause__ = error.with_traceback(None)
        return refusal

    def unreadable(self, error: BaseException) -> BaseException:
        lines = messages.not_unpickled(
            "result", self.describe(), f"{type(error).__name__}: {error}"
        )
        unreadable = TransferError(paragraph(lines))
        unreadable.__cause__ = error
        return unreadable

    def error_for(self, stage: Stage, failure: Failure) -> BaseException:
        if stage != Stage.RECEIVING:
            return self.raised(failure)
        lines = messages.not_unpickled(
            "function or an argument", self.describe(), failure.summary()
        )
        error = failure.blend(TransferError, paragraph(lines))
        error.__cause__ = RemoteTraceback(failure.trace)
        return error


class _Parts:
    def __init__(self, **parts: object) -> None:
        vars(self).update(parts)


def made_safe(failure: Failure, doing: str, in_iterator: bool) -> BaseException:
    """Wrap SystemExit and StopIteration, which would end a program or loop as if all were well."""
    error = failure.rebuild()
    if isinstance(error, SystemExit):
        # error.code is lost when tblib pickles the error, and Dask installs tblib.
        code = error.args[0] if error.args else None
        text = paragraph(messages.exited(doing, code, failure.where))
    elif in_iterator and isinstance(error, StopIteration):
        text = messages.stop_iteration(doing)
    else:
        return error
    safe = RemoteError(text)
    safe.__cause__ = error
    return safe
