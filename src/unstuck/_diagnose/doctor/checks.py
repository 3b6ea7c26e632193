"""Puts a machine's limits into words, with a fix for each problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from unstuck._diagnose import recorded
from unstuck._diagnose.doctor.machine import Machine
from unstuck._os.limits import Effect
from unstuck._report.text import duration, escape_controls, plural, size

_ENOUGH_DESCRIPTORS = 1024
_ENOUGH_SHARED_MEMORY = 1_000_000_000
_TASKS_PER_WORKER = 8  # itself and a few threads
_PLAIN_WORKER = 50_000_000  # bytes, where there is no torch to measure
_SLOW_IMPORT = 1.0  # seconds


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    fix: str | None = None  # None if all is well


def checks(machine: Machine) -> list[Check]:
    each = (_cores, _cap, _memory, _descriptors, _tasks, _shm, _start_method, _torch, _ranks, _why)
    return [check for examine in each if (check := examine(machine))]


def table(results: Sequence[Check]) -> list[str]:
    width = max(len(check.name) for check in results)
    lines = []
    for check in results:
        lines.append(f"{'problem' if check.fix else 'ok':7}  {check.name:{width}}  {check.found}")
        if check.fix:
            lines.append(f"  help: {check.fix}")
    problems = sum(check.fix is not None for check in results)
    return [
        *map(escape_controls, lines),
        "",
        f"{plural(problems, 'problem') if problems else 'No problems'} found.",
    ]


def _cores(machine: Machine) -> Check:
    usable, found = machine.usable_cores, f"{machine.usable_cores} usable of {machine.cores}"
    if usable >= machine.cores:
        return Check("cores", found)
    quota = machine.cpu_quota
    cause = f"a quota of {quota:g}" if quota and usable < machine.allowed_cores else "CPU affinity"
    return Check(
        "cores",
        f"{found}, because of {cause}",
        f"os.cpu_count() says {machine.cores}, so libraries start too many workers and threads:"
        f" ask for {plural(usable, 'worker')}, and set OMP_NUM_THREADS={usable}",
    )


def _cap(machine: Machine) -> Check | None:
    if (cap := machine.max_workers) is None:
        return None
    valid = cap.strip().isdecimal() and int(cap) > 0
    fix = None if valid else "set it to a whole number from 1 up, or unset it"
    return Check("worker cap", f"UNSTUCK_MAX_WORKERS={cap}", fix)


def _memory(machine: Machine) -> Check:
    if (room := machine.memory) is None:
        return Check("memory", "unknown: this system gives no plausible figure")
    cost = (machine.torch and machine.torch.memory) or _PLAIN_WORKER
    fit = room.available // cost
    found = f"{size(room.available)} free of {size(room.limit)} ({room.source}"
    found += ")" if room.hard else ", which can grow)"
    if machine.torch and machine.torch.memory:
        found += f": room to import torch {plural(fit, 'time')}"
    if room.effect is Effect.KILLS_ALL:
        found += "; at the limit the whole container is killed, not one worker"
    # There must be room for a worker on each core, and for the main process.
    if fit > machine.usable_cores or not room.hard:
        return Check("memory", found)
    if machine.platform == "win32":
        fix = "enlarge the page file, or let Windows manage it (System Properties > Advanced)"
    elif room.effect is Effect.REFUSES:
        fix = "raise vm.overcommit_ratio, or add swap"
    elif "cgroup" in room.source:
        fix = "raise the limit (docker run --memory, Kubernetes limits.memory, Slurm --mem)"
    else:
        fix = "end other jobs, or add swap"
    return Check("memory", found, f"too little for a worker on each core: {fix}")


def _descriptors(machine: Machine) -> Check:
    soft, hard = machine.descriptors or (None, None)
    if soft is None:
        return Check("descriptors", "no limit that workers could reach")
    found = f"{soft:,} for each process"
    if soft >= _ENOUGH_DESCRIPTORS:
        return Check("descriptors", found)
    if hard is None or hard >= _ENOUGH_DESCRIPTORS:
        return Check("descriptors", found, f"raise it: ulimit -n {min(hard or 8192, 8192)}")
    fix = "raise the hard limit: nofile in limits.conf, or docker run --ulimit nofile=8192"
    return Check("descriptors", found, fix)


def _tasks(machine: Machine) -> Check | None:
    if (left := machine.tasks_left) is None:
        return None
    enough = left >= machine.usable_cores * _TASKS_PER_WORKER
    fix = None if enough else "raise pids.max (docker run --pids-limit, systemd TasksMax)"
    return Check("processes", f"the cgroup allows {left:,} more, threads included", fix)


def _shm(machine: Machine) -> Check | None:
    if (free := machine.shared_memory) is None:
        return None
    fix = (
        "torch's own DataLoader dies of a bus error when this fills up:"
        " use unstuck.DataLoader, or docker run --shm-size=8g"
    )
    return Check("/dev/shm", f"{size(free)} free", None if free >= _ENOUGH_SHARED_MEMORY else fix)


def _start_method(machine: Machine) -> Check:
    meaning = {
        "fork": "workers start at once, as copies of the main process",
        "spawn": "each worker starts Python and imports your modules again",
        "forkserver": "workers are forked from a server, and import your modules again",
    }
    return Check("start method", f"{machine.start_method}: {meaning[machine.start_method]}")


def _torch(machine: Machine) -> Check:
    if (torch := machine.torch) is None:
        return Check("import torch", "not installed; only the loader needs it")
    if torch.error:
        fix = 'run python -c "import torch" for the whole error'
        if "1455" in torch.error:
            fix = "the page file is too small: enlarge it, or let Windows manage it"
        return Check("import torch", f"fails: {torch.error}", fix)
    memory = f" and {size(torch.memory)}" if torch.memory else ""
    found = f"{duration(torch.seconds)}{memory} (torch {torch.version})"
    if machine.start_method == "fork" or torch.seconds < _SLOW_IMPORT:
        return Check("import torch", found)
    fix = (
        "torch's own DataLoader pays this for every worker in every epoch:"
        " use unstuck.DataLoader, or persistent_workers=True"
    )
    if torch.cuda and machine.platform == "win32":
        fix += "; without a GPU, a CPU build of torch commits far less memory"
    return Check("import torch", found, fix)


def _ranks(machine: Machine) -> Check | None:
    if (torch := machine.torch) is None or torch.error or machine.platform != "linux":
        return None
    backend = "nccl" if torch.cuda else "gloo"
    if not (lack := recorded.lack(torch.version, [backend], machine.recorder_variables)):
        return Check("ranks", f"`unstuck run` can read torch's record of {backend}'s collectives")
    fix = "unset it" if not recorded.lack(torch.version, [backend], {}) else "use a newer torch"
    return Check("ranks", lack, f"a hang between ranks is told without numbers and shapes: {fix}")


def _why(machine: Machine) -> Check:
    name, obstacle = "unstuck why", machine.why_obstacle
    if obstacle is None:
        return Check(name, "may read your other Python processes")
    if obstacle == "no py-spy":
        return Check(name, "cannot read stacks without py-spy", "pip install py-spy")
    if obstacle != "refused":
        fix = "pip install --upgrade py-spy"
        return Check(name, "py-spy cannot read this version of Python", fix)
    if machine.platform == "win32":
        fix = "run it as administrator"
    elif machine.ptrace_scope == 3:
        fix = "kernel.yama.ptrace_scope is 3, which only a reboot with another setting undoes"
    elif machine.ptrace_scope:
        fix = "run it with sudo, or allow it for all: sudo sysctl kernel.yama.ptrace_scope=0"
    elif machine.platform == "linux":
        fix = "run it with sudo; start a container with --cap-add SYS_PTRACE"
    else:
        fix = "run it with sudo"
    return Check(name, "is refused the stacks and positions of other processes", fix)
