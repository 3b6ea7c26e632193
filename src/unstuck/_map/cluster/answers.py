"""Turns what a worker sent back into an outcome."""

from __future__ import annotations

import pickle

from unstuck._ipc.failure import RemoteTraceback
from unstuck._map.backend import Chunk, Fault, Outcome, describe, fault_from
from unstuck._map.cluster import messages
from unstuck._map.cluster.work import Answer
from unstuck._pools import messages as pool_messages
from unstuck._report.output import paragraph
from unstuck.errors import TransferError


def unpack(function: object, data: bytes | None, sent: int, chunk: Chunk) -> Outcome:
    """With no `data`, it only stood in line on workers that were lost, and is handed back."""
    try:
        answer = pickle.loads(data) if data else Answer([])
    except BaseException as error:
        refusal = _unreadable("result", function, chunk, repr(error))
        refusal.__cause__ = error
        return Outcome(chunk, fault=Fault("transfer", refusal))
    if answer.failure and answer.trouble:
        refusal = _unreadable(answer.trouble, function, chunk, answer.failure.summary())
        refusal.__cause__ = RemoteTraceback(answer.failure.trace)
        is_item = answer.trouble == "item"
        return Outcome(chunk, fault=Fault("transfer" if is_item else "fatal", refusal))
    fault = fault_from(answer.failure, chunk, len(answer.results), function)
    return Outcome(chunk, answer.results, answer.seconds, sent + len(data or b""), fault)


def _unreadable(what: str, function: object, chunk: Chunk, cause: str) -> TransferError:
    if what == "function":
        return TransferError(paragraph(messages.function_not_loaded(function, cause)))
    doing = describe(chunk, -1, function)
    return TransferError(paragraph(pool_messages.not_unpickled(what, doing, cause)))
