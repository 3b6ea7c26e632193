import os
import subprocess
import sys

import pytest

from unstuck._os import cgroups, limits

MB = 1 << 20
has_cgroups = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")


def write_tree(root, files: dict[str, object]):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def machine(root, cgroup: str, mount: str, files: dict[str, object], swap: int = 0):
    """A /proc and a cgroup mount as the kernel lays them out, with 8000 MB available."""
    meminfo = f"MemTotal: {16000 * 1024} kB\nMemAvailable: {8000 * 1024} kB\n"
    meminfo += f"SwapTotal: {swap * 1024} kB\nSwapFree: {swap * 1024} kB"
    mountinfo = "30 20 0:26 " + mount.format(str(root / "c g").replace(" ", r"\040"))
    write_tree(
        root / "proc", {"meminfo": meminfo, "self/cgroup": cgroup, "self/mountinfo": mountinfo}
    )
    write_tree(root / "c g", files)
    return root / "proc"


V2 = "/ {} rw shared:4 - cgroup2 cgroup2 rw"
V2_FILES = {
    "job/memory.max": 1000 * MB,
    "job/memory.current": 900 * MB,
    "job/memory.stat": f"shmem {50 * MB}\ninactive_file {200 * MB}\nactive_file {100 * MB}",
    "job/cpu.max": "150000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}


@has_cgroups
def test_v2_limits_of_an_ancestor_count_and_cache_is_free(tmp_path):
    proc = machine(tmp_path, "0::/job/step", V2, V2_FILES)
    room = limits.MemoryRoom(400 * MB, 1000 * MB, "the cgroup's memory limit", hard=True)
    assert limits.linux_memory_room(proc) == room
    assert cgroups.cpu_quota(cgroups.folders("cpu", proc=proc)) == 1.5


@has_cgroups
@pytest.mark.parametrize(("allowed", "available"), [("max", 900), (0, 400), (100 * MB, 500)])
def test_swap_counts_as_far_as_the_cgroup_may_use_it(tmp_path, allowed, available):
    files = {**V2_FILES, "job/memory.swap.max": allowed, "job/memory.swap.current": 0}
    proc = machine(tmp_path, "0::/job/step", V2, files, swap=500)
    assert limits.linux_memory_room(proc).available == available * MB


@has_cgroups
@pytest.mark.parametrize(("limit", "available"), [(1000 * MB, 350), (2**63 - 4096, 8000)])
def test_v1_in_a_container_that_sees_only_its_own_group(tmp_path, limit, available):
    files = {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": 700 * MB,
        "memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MB}",
        "cpu.cfs_quota_us": 50000,
        "cpu.cfs_period_us": 100000,
    }
    mount = "/docker/abc {} ro - cgroup cgroup rw,cpu,memory"
    proc = machine(tmp_path, "4:cpu,memory:/docker/abc\n0::/", mount, files)
    assert limits.linux_memory_room(proc).available == available * MB
    assert cgroups.cpu_quota(cgroups.folders("cpu", proc=proc)) == 0.5


@has_cgroups
def test_a_group_outside_our_namespace_does_not_get_our_limits(tmp_path):
    proc = machine(tmp_path, "0::/../other", V2, {"cpu.max": "50000 100000"})
    assert cgroups.folders("cpu", proc=proc) == []


@has_cgroups
@pytest.mark.parametrize(
    ("files", "available", "effect"),
    [
        ({"job/memory.oom.group": 1}, 400, "kills all"),
        ({"job/step/memory.oom.group": 1}, 400, "kills all"),
        ({"memory.oom.group": 1}, 400, "kills one"),  # It lies above the limit.
        ({"job/memory.oom.group": 0, "job/memory.high": "max"}, 400, "kills one"),
        ({"job/memory.oom.group": 1, "job/memory.high": 950 * MB}, 350, "throttles"),
    ],
)
def test_what_happens_at_a_v2_limit(tmp_path, files, available, effect):
    room = limits.linux_memory_room(machine(tmp_path, "0::/job/step", V2, V2_FILES | files))
    assert (room.available, room.effect) == (available * MB, effect)


@has_cgroups
@pytest.mark.parametrize(("mode", "available"), [(0, 8000), (2, 1000)])
def test_the_commit_limit_counts_under_strict_overcommit(tmp_path, mode, available):
    proc = machine(tmp_path, "0::/", V2, {})
    with open(proc / "meminfo", "a") as meminfo:
        meminfo.write(f"CommitLimit: {8000 * 1024} kB\nCommitted_AS: {7000 * 1024} kB\n")
    write_tree(proc, {"sys/vm/overcommit_memory": mode})
    assert limits.linux_memory_room(proc).available == available * MB


@has_cgroups
@pytest.mark.parametrize(
    "meminfo",
    [
        "",
        "MemTotal: 0 kB\nMemFree: 0 kB",
        "MemTotal: 1000 kB",
        "MemTotal: 1000 kB\nMemAvailable: 2000 kB",
        f"MemTotal: {2**53} kB\nMemAvailable: {2**53} kB",
    ],
)
def test_a_missing_or_implausible_figure_is_unknown(tmp_path, meminfo):
    proc = machine(tmp_path, "0::/", V2, {"memory.max": 1000 * MB})
    write_tree(proc, {"meminfo": meminfo})
    assert limits.linux_memory_room(proc) is limits.UNKNOWN_ROOM


@has_cgroups
def test_private_memory_is_unknown_under_gvisor(tmp_path, monkeypatch):
    stat = "4 (python) S 1 1 1 0 0 0 0 0 0 0 1 0 0 0 20 0 1 0 35 278982656 30161" + " 0" * 28
    pid = os.getpid()
    write_tree(tmp_path, {f"{pid}/stat": stat, f"{pid}/statm": "68111 30161 0 0 0 0 0"})
    assert not cgroups.is_imitated(pid)
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    assert (limits.private_memory(pid), bool(limits.resident_memory(pid))) == (None, True)


def test_this_machine():
    room = limits.memory_room()
    assert 0 < room.available <= room.limit
    assert 1 <= limits.usable_cores() <= os.cpu_count()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_affinity_limits_the_cores():
    program = (
        "import psutil; me = psutil.Process(); me.cpu_affinity(me.cpu_affinity()[:1]);"
        "from unstuck._os.limits import usable_cores; print(usable_cores())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 1


def test_the_memory_of_a_process_and_of_one_that_is_gone():
    program = "import os; kept = b'x' * 100 * 2**20; print(os.getpid(), flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as child:
        pid = int(child.stdout.readline())
        assert 100 * MB < limits.private_memory(pid) < 160 * MB
        assert 100 * MB < limits.resident_memory(pid) < 160 * MB
        child.communicate(b"\n")
    assert (limits.private_memory(pid), limits.resident_memory(pid)) == (None, None)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and smaps")
def test_pages_shared_since_a_fork_are_not_private():
    program = (
        "import os; kept = b'x' * 100 * 2**20\n"
        "if os.fork(): os.wait()\nelse: print(os.getpid(), flush=True); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as child:
        pid = int(child.stdout.readline())
        assert limits.private_memory(pid) < 20 * MB < 100 * MB < limits.resident_memory(pid)
        child.communicate(b"\n")


@pytest.mark.skipif(sys.platform != "win32", reason="Windows only")
@pytest.mark.parametrize(
    ("entry", "grows"),
    [("?:\\pagefile.sys", True), ("C:\\none.sys 0 0", True), ("C:\\none.sys 512 4096", True),
     ("C:\\none.sys 4096 4096", False)],
)  # fmt: skip
def test_page_file_settings(entry, grows):
    from unstuck._os.windows.api import entry_may_grow

    assert entry_may_grow(entry) is grows
