"""Sentences about workers that die, time out, fail to start or fill the memory."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any

from unstuck._core.events import Death
from unstuck._core.sizing import Climb
from unstuck._os.limits import UNKNOWN_ROOM, Effect, MemoryRoom
from unstuck._report.text import duration, place, plural, size
from unstuck._supervisor.deaths import UNSEEN

if TYPE_CHECKING:
    from unstuck._diagnose.worker_watch import Finding

MAIN_PROCESS = "the main process"
_TIMES = {1: "", 2: ", twice,", 3: ", three times,"}
_AT_THE_LIMIT = {
    Effect.KILLS_ALL: "the kernel then kills the whole container (memory.oom.group), so no worker"
    " can be replaced",
    Effect.THROTTLES: "the kernel then slows every process down, almost to a halt",
    Effect.REFUSES: "allocations and forks then fail",
}


def who(name: str, pid: int) -> str:
    return f"{name} (pid {pid})" if pid else name


def how_it_ended(death: Death) -> str:
    if death.out_of_memory:
        return f"was killed for lack of memory ({death.signal}, by the kernel's OOM killer)"
    if death.signal:
        return f"was killed by {death.signal}"
    if death.call == UNSEEN:
        return "ended (the program handles or ignores SIGCHLD, which may hide the exit code)"
    return f"exited with code {death.code}" + (f" through {death.call}" if death.call else "")


def died(name: str, death: Death, doing: str, times: int = 1) -> str:
    repeated = _TIMES.get(times, f", {times} times,")
    return f"{who(name, death.pid)} {how_it_ended(death)}{repeated} {doing}"


def place_of(death: Death) -> str:
    return place(death.where) if death.where else ""


def cause_advice(death: Death) -> str:
    if death.out_of_memory:
        return "help: use fewer workers or smaller batches, or raise the memory limit"
    if death.signal == "SIGKILL":
        return "help: something outside sent it: look for a memory limit, a scheduler or a watchdog"
    return ""


def death_facts(death: Death) -> dict[str, Any]:
    return {
        "pid": death.pid,
        "exitcode": death.code,
        "signal": death.signal,
        "out_of_memory": death.out_of_memory,
        "where": death.where and vars(death.where),
    }


def failed_start(name: str, death: Death, error: str, trace: str) -> list[str]:
    """`error` and `trace` are empty if it died without raising."""
    if "bootstrapping" in trace:  # Multiprocessing's text goes on for a page.
        error = " ".join(error.partition("\n\n")[0].split())
    cause = f"raised {error}" if error else how_it_ended(death)
    lines = [f"{who(name, death.pid)} could not start: it {cause}", place_of(death)]
    lines += death.log.strip().splitlines()
    if "bootstrapping" in trace:
        lines.append('help: start workers only under `if __name__ == "__main__":`')
    elif death.lacked_memory(error):
        lines.append(f"help: {MORE_MEMORY}")
    elif error:
        lines.append("help: a spawned worker imports your modules afresh; that has to work there")
    elif not death.signal:
        lines.append("help: a library that exits as it loads says why on stderr, just above")
    return lines


MORE_MEMORY = (
    "free some memory or raise its limit (on Windows, enlarge the page file); if you train on the"
    ' CPU, install torch\'s CPU build; move heavy imports under `if __name__ == "__main__":`'
)


def fewer_processes(lanes: int, processes: int, cause: str, room: MemoryRoom) -> list[str]:
    free = f"{size(room.available)} of {size(room.limit)} is free under {room.source}"
    return [
        f"running {lanes} workers on {plural(processes, 'process')}: {cause}",
        "" if room is UNKNOWN_ROOM else free,
        f"the batches are those of {lanes} workers, each with its own dataset and random streams;"
        " state inside native code or installed libraries is shared, which cannot be checked",
        f"help: for all {lanes} processes, {MORE_MEMORY}",
    ]


def lost_keeper(pid: int, code: int | None) -> list[str]:
    if code == errno.EMFILE:
        return [
            f"the keeper (pid {pid}), which starts the workers, has ended: Too many open files",
            "help: raise the limit with `ulimit -n`, or keep fewer files open",
        ]
    return [
        f"the keeper (pid {pid}), which starts the workers, was killed, and they with it",
        "help: start the epoch or pool again; if it recurs, look for a memory limit or a watchdog",
    ]


def stopped_keeper(pid: int) -> list[str]:
    return [
        f"the keeper (pid {pid}), the process that starts and replaces workers, is stopped",
        f"help: kill -CONT {pid}",
    ]


def out_of_descriptors(limit: int | None) -> list[str]:
    return [
        f"too many open files: this process may have {limit} file descriptors, and has used them",
        "help: raise the limit with `ulimit -n`, close files sooner, or use fewer workers",
    ]


def lock_left_taken(name: str, death: Death, lock: str, is_sure: bool) -> list[str]:
    outcome = "nothing is left to release it" if is_sure else "whatever needs it may wait for ever"
    return [
        f"{who(name, death.pid)} {how_it_ended(death)}, and the shared lock {lock} has been"
        f" taken ever since: {outcome}",
        place_of(death),
        cause_advice(death),
        "help: a process that dies does not release multiprocessing's locks; a file lock is"
        " released, and a log file for each worker needs none",
    ]


def timed_out(what: str, limit: float, option: str, finding: Finding | None) -> list[str]:
    lines = [f"{what} timed out after {limit:g} seconds ({option})"]
    if finding:
        lines[0] += f"; pid {finding.pid} {finding.headline}"
        lines += finding.places
    return lines


def climbing(name: str, pid: int, doing: str, climb: Climb, room: MemoryRoom) -> list[str]:
    if name == MAIN_PROCESS:
        cause = ["help: unless it is still loading, look for kept batches, results or losses"]
    elif climb.copying:
        cause = [
            "it is copying pages that it shared with its parent, as reading a large Python list or"
            " dict does",
            "help: keep the rows in unstuck.SharedList, or in a numpy array",
        ]
    else:
        cause = [
            "it keeps what it allocates, as a growing cache or a leak does",
            "help: bound the cache, or pass max_memory= to recycle workers",
        ]
    subject = f"{who(name, pid)}, {doing}," if doing else who(name, pid)
    when = f"in about {duration(climb.seconds_left)}" if climb.seconds_left else "at any moment"
    return [
        f"the memory of {subject} is climbing: it has grown by {size(climb.grown)} to"
        f" {size(climb.private)}, at {size(climb.rate)} a second; {room.source} will be met {when}",
        _AT_THE_LIMIT.get(room.effect, ""),
        *cause,
    ]
