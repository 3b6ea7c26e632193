"""The advice for machines that the tests cannot run on."""

from dataclasses import replace

import pytest

from unstuck._diagnose.doctor.checks import checks
from unstuck._diagnose.doctor.machine import Machine, TorchImport
from unstuck._os.limits import MemoryRoom

GB = 10**9
HEALTHY = Machine(
    platform="linux",
    cores=4,
    allowed_cores=4,
    cpu_quota=None,
    usable_cores=4,
    max_workers=None,
    memory=MemoryRoom(16 * GB, 16 * GB, "the machine's memory", hard=True),
    descriptors=(1024, None),
    tasks_left=None,
    shared_memory=8 * GB,
    start_method="fork",
    torch=TorchImport("2.13.0", 3.0, 2 * GB, cuda=True),
    why_obstacle=None,
    ptrace_scope=None,
)


def fixes(**changes) -> list[str]:
    return [check.fix for check in checks(replace(HEALTHY, **changes)) if check.fix]


def test_a_torch_without_a_recorder_of_collectives_is_told():
    assert "newer torch" in fixes(torch=TorchImport("2.7.1", 3.0, GB, cuda=False))[0]
    assert fixes(torch=TorchImport("2.7.1", 3.0, GB, cuda=True)) == []
    assert "unset it" in fixes(recorder_variables={"TORCH_FR_BUFFER_SIZE": "0"})[0]


def test_a_healthy_machine_and_a_page_file_that_can_grow_need_no_fix():
    assert fixes() == []
    assert fixes(platform="win32", memory=MemoryRoom(GB, 8 * GB, "", hard=False)) == []


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"platform": "win32", "memory": MemoryRoom(5 * GB, 8 * GB, "", True)}, "page file"),
        ({"memory": MemoryRoom(GB, GB, "the cgroup's memory limit", True)}, "--memory"),
        ({"platform": "win32", "start_method": "spawn"}, "a CPU build of torch"),
        ({"cpu_quota": 1.5, "usable_cores": 2}, "ask for 2 workers"),
        ({"shared_memory": 64_000_000}, "--shm-size"),
        ({"tasks_left": 5}, "pids.max"),
        ({"descriptors": (256, 256)}, "hard limit"),
        ({"why_obstacle": "refused", "ptrace_scope": 1}, "kernel.yama.ptrace_scope=0"),
        ({"why_obstacle": "refused"}, "--cap-add SYS_PTRACE"),
    ],
)
def test_each_problem_has_its_fix(changes, says):
    (fix,) = fixes(**changes)
    assert says in fix
