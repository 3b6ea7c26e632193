"""Carries an exception to another process, even one that pickle cannot."""

from __future__ import annotations

import contextlib
import functools
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from unstuck._core.frames import Frame
from unstuck._ipc import parcel
from unstuck._ipc.packer import Packer
from unstuck._os.stacks import origin, users_frame
from unstuck.errors import RemoteError


class RemoteTraceback(Exception):
    """The cause of a worker's exception: shows where it was raised."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


@dataclass
class Failure:
    name: str
    message: str
    trace: str
    where: Frame | None
    # These are pickled one by one, so that whichever part can arrive does.
    kind: bytes
    whole: bytes
    arguments: bytes
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, error: BaseException, packer: Packer) -> Failure:
        def flat(thing: object) -> bytes:
            try:
                return parcel.flatten(packer.pack(thing))
            except Exception:
                return b""

        trace = error.__traceback__
        while trace and trace.tb_next and origin(trace.tb_frame.f_code.co_filename) == "unstuck":
            trace = trace.tb_next
        try:
            message = str(error)
        except Exception:
            message = "(its __str__ failed)"
        return cls(
            type(error).__name__,
            message,
            "".join(traceback.format_exception(type(error), error, trace)),
            where_raised(trace),
            flat(type(error)),
            flat(error),
            flat(error.args),
            {name: flat(value) for name, value in vars(error).items()},
        )

    def summary(self) -> str:
        return f"{self.name}: {self.message.strip()}".removesuffix(": ")

    def error_type(self) -> type[BaseException] | None:
        kind = _load(self.kind)
        return kind if isinstance(kind, type) and issubclass(kind, BaseException) else None

    def rebuild(self) -> BaseException:
        """The exception as it was raised, with the worker's traceback as its cause."""
        error: BaseException = _load(self.whole)
        if not isinstance(error, BaseException):
            error = self.blend(RemoteError, self.message)
        error.__cause__ = RemoteTraceback(self.trace)
        return error

    def blend(self, other: type[Exception], text: str) -> BaseException:
        """An exception that says `text`, is caught as its own type and as `other`, and has the
        original's attributes. Its constructor is not called: that is what pickle fails at."""
        try:
            bases: Any = self.error_type(), other
            kind = _blended(*bases)
            error = kind.__new__(kind)
        except Exception:  # The type did not arrive, or allows no subclass.
            return other(text if self.name in text else f"{self.name}: {text}")
        error.args = _load(self.arguments) or (text,)
        vars(error).update({name: _load(data) for name, data in self.attributes.items() if data})
        vars(error)["_text"] = text
        return error


def where_raised(trace: TracebackType | None) -> Frame | None:
    return users_frame(
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in reversed(list(traceback.walk_tb(trace)))
    )


@functools.lru_cache(maxsize=256)
def _blended(kind: Any, other: Any) -> type[BaseException]:
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: self._text,
        "__reduce__": lambda self: (_remake, (kind, other, self.args), vars(self)),
    }
    return type(kind.__name__, (other,) if issubclass(other, kind) else (kind, other), members)


def _remake(kind: Any, other: Any, arguments: Any) -> BaseException:
    blended = _blended(kind, other)
    error = blended.__new__(blended)
    error.args = arguments
    return error


def _load(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return parcel.Parcel(data).load()
    return None
