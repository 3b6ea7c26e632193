"""What watching says: why stock waits, and where the engine would help."""

from __future__ import annotations

from unstuck._core.events import Death

ENGINE_FOR_POOLS = "help: `unstuck run --engine` sends small tasks and large arrays at less cost"
ENGINE_FOR_STARTS = (
    "`unstuck run --engine` gives the same batches, and imports torch and its like only once"
)
TASK_IS_LOST = "the Pool starts another worker, and waits for that task's result for ever"
QUEUE_LEFT_LOCKED = "it held the lock of the pool's queue, so the pool will never go on or end"
QUEUE_MAY_BE_LOCKED = "it was sending a result, so the pool's queue may be locked for ever"
PARENT_IS_BLOCKED = (
    "its parent is still writing to it, and will wait for ever or get BrokenPipeError"
)
MAKE_IT_IMPORTABLE = (
    "help: define a task's function, and the classes of its arguments, at the top level of a file:"
    ' before the pool is made, and outside `if __name__ == "__main__":`'
)
STARTS_AGAIN = "the Pool starts workers again and again, for as long as they fail"


def way_through(job: str, death: Death, lacked_memory: bool, has_engine: bool) -> str:
    """The line that names the flag with which the job would go on, or else the next step."""
    is_loader = job == "DataLoader"
    if lacked_memory and is_loader and has_engine:
        return (
            "help: `unstuck run --max-workers auto` gives the same batches from as many processes"
            " as fit in memory"
        )
    if lacked_memory:
        fewer = "lower num_workers" if is_loader else "`unstuck run --max-workers N` starts fewer"
        return f"help: {fewer}{' workers' * (not is_loader)}; or raise the memory limit"
    if has_engine:
        again = "reading an item" if is_loader else "running a task"
        return (
            f"help: `unstuck run --retries 2` replaces the worker and goes on, if {again} again is"
            " harmless"
        )
    return "" if death.signal == "SIGKILL" else "help: run that work on its own to reproduce it"


def engine_for_loaders(share: float) -> str:
    return (
        "help: `unstuck run --engine` gives the same batches with less start-up and transfer,"
        f" which took {share:.0%} of the time here"
    )
