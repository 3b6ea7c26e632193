"""What is known of one rank of a distributed job, and the collective that its stack shows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from unstuck._core.frames import Frame, Stack
from unstuck._os.stacks import origin, users_frame

RENDEZVOUS = "init_process_group"
BACKWARD = "a backward pass"
FORWARD = "DDP's forward pass"
UNNAMED = "a collective"

C10D = "torch/distributed/distributed_c10d.py"
_OPERATION = re.compile(
    r"(monitored_)?barrier|(all_)?(reduce|gather)\w*|all_to_all\w*|broadcast\w*|scatter\w*"
    r"|(send|recv)(_object_list)?|batch_isend_irecv|new_group|(init|destroy)_process_group"
)
# Each pattern is matched against "file:function" of the frames that are not the user's.
_HIDDEN_IN = {
    r"/torchmetrics/|/logger_connector/result\.py|/ignite/metrics/": "a synced metric",
    r"/distributed/checkpoint/|:_?save_(checkpoint|state|model)$": "a checkpoint",
    r"/nn/modules/batchnorm\.py": "SyncBatchNorm",
    r"/nn/parallel/distributed\.py:__init__": "DDP's constructor",
    r"/nn/parallel/distributed\.py:_(pre_forward|sync_\w*buffers)": FORWARD,
    r"/torch/autograd/\w+\.py:backward": BACKWARD,
    r"/distributed/fsdp/": "FSDP",
}
_LONGEST_ERROR = 160
_WAIT = re.compile(r"(?<!\bos)\.wait\(")
_FOR_A_THREAD = re.compile(r"/threading\.py:(join|_shutdown)$|/futures/_base\.py:result$")
_GPU_SYNC = re.compile(r"\.(item|tolist|cpu|synchronize)\(")

State = Literal["running", "stopped", "left", "finished", "dead"]


@dataclass(frozen=True)
class Call:
    """A call that waits for other ranks. From `group` on, the fields need the rank's helper."""

    operation: str
    where: Frame | None = None
    inside: str = ""  # what made the call, if the user's line does not show it
    peer: int | None = None  # of a send or a receive
    group: str = ""
    members: Sequence[Sequence[int]] = ()  # (start, stop, step) of each run; empty for all ranks
    number: int | None = None  # within the group
    recorded_as: str = ""
    shapes: str = ""
    waited: float | None = None
    timeout: float | None = None

    @property
    def time_left(self) -> float | None:
        return None if self.timeout is None else max(0.0, self.timeout - (self.waited or 0))


@dataclass(frozen=True)
class Batches:
    """How far a rank has come in one of its loaders."""

    epochs: int  # that have ended
    length: int | None  # of the last of those
    taken: int  # in the epoch that is under way
    planned: int | None = None  # for that epoch, if its sampler can tell
    is_latest: bool = True  # No other loader has been asked for a batch since.


@dataclass(frozen=True)
class Rank:
    """All of it is plain data, since it travels to other machines as JSON."""

    number: int
    size: int  # of the whole job
    pid: int = 0
    host: str = ""
    state: State = "running"  # "left" is alive, but past destroy_process_group
    call: Call | None = None
    where: Frame | None = None
    counts: Mapping[str, int] | None = None  # collectives entered in each group
    recent: Sequence[Call] = ()  # the last few of those
    loaders: Sequence[Batches] = ()
    error: str = ""  # the exception that it is handling
    raised_at: Frame | None = None
    verdict: str = "unknown"  # on the culprit at the end of its own chain of waits
    seconds_left: Sequence[float] | None = None  # the least and the most that its loop needs
    account: Sequence[str] = field(default=())  # that chain in words
    advice: str = ""


def rank_from(data: Mapping[str, Any]) -> Rank:
    """The inverse of `dataclasses.asdict`."""

    def frame(fields: Mapping[str, Any] | None) -> Frame | None:
        return Frame(**fields) if fields else None

    def call(fields: Mapping[str, Any]) -> Call:
        return Call(**{**fields, "where": frame(fields.get("where"))})

    parts: dict[str, Any] = {
        "call": data.get("call") and call(data["call"]),
        "recent": tuple(map(call, data.get("recent", ()))),
        "where": frame(data.get("where")),
        "raised_at": frame(data.get("raised_at")),
        "loaders": tuple(Batches(**fields) for fields in data.get("loaders", ())),
    }
    return Rank(**{**data, **parts})


def error_text(kind: str, message: str) -> str:
    """Empty for the exceptions that only steer a program."""
    if kind in ("StopIteration", "StopAsyncIteration", "GeneratorExit"):
        return ""
    message = message.partition("\n")[0][:_LONGEST_ERROR]
    return f"{kind}: {repr(message) if kind == 'KeyError' else message}" if message else kind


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


def call_in(stack: Stack, innermost_line: str, on_gpu: bool = False) -> Call | None:
    """The call that this stack is in. Whether the thread really waits there is not judged."""
    frames = stack.frames
    if stack.is_at(C10D) or stack.is_at("torch/distributed/rendezvous.py"):
        names = [f.function for f in frames if Stack((f,)).runs(C10D)]
        operation = next(filter(_OPERATION.fullmatch, reversed(names)), UNNAMED)
    elif stack.is_at("torch/autograd/graph.py") or stack.is_at("torch/autograd/__init__.py"):
        operation = "all_reduce"
    elif (
        stack.is_at("torch/distributed/utils.py")
        or stack.is_at("torch/nn/parallel/distributed.py")
        or stack.is_at("torch/distributed/_functional_collectives.py")
        or (stack.is_at("torch/_ops.py") and any("/torch/distributed/" in f.file for f in frames))
        # The waits of threading and subprocess have frames of their own, and a Work's has none.
        or (frames and origin(frames[0].file) != "stdlib" and _WAIT.search(innermost_line))
        # NCCL returns at once, and the rank stands in whatever next needs the result.
        or (on_gpu and (_GPU_SYNC.search(innermost_line) or stack.runs("torch/cuda/__init__.py")))
    ):
        operation = UNNAMED
    else:
        return None
    return Call(operation, users_frame(frames), hidden_in(frames))


def awaited_thread(stack: Stack, others: Iterable[Stack]) -> Stack | None:
    """If this thread waits for another one's end or result, a thread that is in a collective."""
    places = (f"{frame.file}:{frame.function}".replace("\\", "/") for frame in stack.frames[:3])
    if not any(map(_FOR_A_THREAD.search, places)):
        return None
    for other in others:
        call = call_in(other, "") if other.frames else None
        # A thread may listen for messages all its life.
        if call and not is_guess(call) and not call.operation.startswith("recv"):
            return other
    return None


def is_guess(call: Call) -> bool:
    """Whether the stack would look the same if the rank were only computing."""
    return not call.number and (call.operation == UNNAMED or call.inside == BACKWARD)


def hidden_in(frames: Sequence[Frame]) -> str:
    places = [f"{f.file}:{f.function}" for f in frames if origin(f.file) != "user"]
    text = "\n".join(places).replace("\\", "/")
    return next((name for form, name in _HIDDEN_IN.items() if re.search(form, text, re.M)), "")
