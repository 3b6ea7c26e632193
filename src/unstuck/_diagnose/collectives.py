"""Reads the collective that a stack shows. Both a rank's helper and `why` do that."""

from __future__ import annotations

import re
from collections.abc import Sequence

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.snapshot import Call, Certainty, Frames
from unstuck._os.stacks import origin, users_frame

RENDEZVOUS = "init_process_group"
UNNAMED = "a collective"
# These poll, so a thread that moves or wakes may still be waiting in them.
POLLING = (RENDEZVOUS, "new_group")

_OPERATION = re.compile(
    r"(monitored_)?barrier|(all_)?(reduce|gather)\w*|all_to_all\w*|broadcast\w*|scatter\w*"
    r"|(send|recv)(_object_list)?|batch_isend_irecv|new_group|(init|destroy)_process_group"
)
_WAIT = re.compile(r"(?<!\bos)\.wait\(")
_GPU_SYNC = re.compile(r"\.(item|tolist|cpu|synchronize)\(")


def error_text(kind: str) -> str:
    """The class alone, since the text may be secret. Empty for those that only steer a program."""
    return "" if kind in ("StopIteration", "StopAsyncIteration", "GeneratorExit") else kind


def runs(numbers: Sequence[int]) -> list[tuple[int, int, int]]:
    """Sorted numbers as ranges, since a list of members from each member would be quadratic."""
    found: list[tuple[int, int, int]] = []
    for number in numbers:
        start, stop, step = found[-1] if found else (0, 0, 0)
        if found and (stop == start + 1 or number == stop - 1 + step):
            found[-1] = start, number + 1, number - stop + 1
        else:
            found.append((number, number + 1, 1))
    return found


def call_in(frames: Frames, innermost_line: str, on_gpu: bool = False) -> Call | None:
    """The call that this stack is in. Whether the thread really waits there is not judged."""
    operation = UNNAMED
    certainty: Certainty = "possible"
    if known.find(frames[:1], "collective"):
        names = [frame.function for frame in frames if known.plays(frame, "collective")]
        operation = next(filter(_OPERATION.fullmatch, reversed(names)), UNNAMED)
        certainty = "likely" if operation == UNNAMED else "sure"
    # The waits of threading and subprocess have frames of their own, and a Work's has none.
    elif frames and origin(frames[0].file) != "stdlib" and is_wait_for_work(innermost_line):
        certainty = "likely"
    elif known.find(frames[:1], "backward"):
        operation = "all_reduce"
    elif not (
        known.find(frames[:1], "unnamed collective")
        or (known.find(frames[:1], "operator") and known.find(frames, "distributed"))
        # NCCL returns at once, and the rank stands in whatever next needs the result.
        or (on_gpu and (_GPU_SYNC.search(innermost_line) or known.find(frames, "GPU sync")))
    ):
        return None
    return Call(operation, users_frame(frames), hidden_in(frames), certainty=certainty)


def is_wait_for_work(line: str) -> bool:
    return _WAIT.search(line) is not None


def is_transfer(operation: str) -> bool:
    """Whether it is between two ranks."""
    return operation.startswith(("send", "recv", "batch_isend"))


def awaited_thread(frames: Frames, others: Sequence[Frames]) -> int | None:
    """If it waits for another thread's end or result, the index of one in a collective."""
    for index, other in enumerate(
        others if known.find(frames[:3], "join", "exit", "future") else ()
    ):
        # A thread may listen for messages all its life.
        if (
            (call := call_in(other, ""))
            and not is_guess(call)
            and not call.operation.startswith("recv")
        ):
            return index
    return None


def is_guess(call: Call) -> bool:
    """Whether the stack would look the same if the rank were only computing."""
    return not call.number and (call.operation == UNNAMED or call.inside == known.BACKWARD)


def only_waits(call: Call) -> bool:
    """Whether its line waits for work that another line began, and that was not recorded."""
    return call.operation == UNNAMED and not call.inside


def hidden_in(frames: Sequence[Frame]) -> str:
    rows = {known.find([frame], "hides collective") for frame in frames} - {None}
    return next((row.words for row in known.TABLE if row in rows), "") if rows else ""
