"""Pickles for another machine, which has none of the names in this program's main module."""

from __future__ import annotations

import copyreg
import io
import marshal
import types
from typing import Any

import cloudpickle

from unstuck._ipc.failure import Failure
from unstuck._ipc.packer import Packer, Peer
from unstuck._ipc.parcel import Packed


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        # cloudpickle would leave out the name of the code's file.
        if type(thing) is types.CodeType:
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, BaseException):
            # Dask has tblib reduce exceptions, which skips __init__ and so loses SystemExit's code.
            reducer = copyreg.dispatch_table.get(type(thing))
            if getattr(reducer, "__module__", "").startswith("tblib"):
                return thing.__reduce_ex__(5)
        return super().reducer_override(thing)


def dumps(thing: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(thing)
    return file.getvalue()


class _ByValue(Packer):
    def pack(self, thing: object) -> Packed:
        return Packed(dumps(thing), ())


def failure_of(error: BaseException) -> Failure:
    return Failure.of(error, _ByValue(Peer(), copy_tensors=True))
