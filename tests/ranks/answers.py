"""What the answer for each of the scenes must hold, under `unstuck run` and `unstuck why`."""

import socket
import sys

from ranks.rank_jobs import RUN, SCENES, line_of, started
from why_targets import side_by_side, unstuck, unstuck_python, why

HOST = socket.gethostname()
# What the answer for each scene holds. {pid} is the process that reached the fault.
IN_BOTH_MODES = {
    "one_of_eight": [
        "ranks 0-4, 6 and 7 wait in all_reduce",
        f"({line_of('eight: waits')}) for rank 5\n",
        f"rank 5 ({HOST}, pid {{pid}}) is waiting to read from a pipe",
        line_of("eight: late"),
    ],
    "stuck_item": ["for rank 1\n", "{pid}", line_of("item: late")],
    "stopped": [f"({line_of('stopped: waits')}) for rank 1", "kill -CONT {pid}"],
    "never_joined": [f"({line_of('rendezvous: waits')}) for rank 1, which has not joined", "pid"],
    "both_receive": ["ranks 0 and 1 each wait to receive", "recv from rank 1", "recv from rank 0"],
    "hidden_error": ["rank 1 raised KeyError", line_of("error: waits")],
    "uneven": ["batch", f"a backward pass ({line_of('uneven: 1')})", line_of("uneven: 0")],
    "validates_alone": [line_of("validates: 0"), "the module's buffers", "`model.module`"],
    "in_a_thread": [f"({line_of('thread: waits')}) for rank 1\n"],
    "timed_wait": ["for rank 1\n", line_of("timed: late")],
    "slow": ["for rank 0", "rank 0 needs about", "more minutes; the barrier"],
}
UNDER_RUN = {
    "behind_a_subgroup": ["for rank 3\n", line_of("subgroup: late"), line_of("subgroup: waits")],
    "dead": ["ranks 0 and 1 wait in barrier #1", "for rank 2, which has died"],
    "finished": ["for rank 0, which has finished"],
    "different": [
        f"rank 0 made barrier #1 ({line_of('different: stray')})",
        f"barrier #2 ({line_of('different: 0')})",
        f"all_gather_object #2 ({line_of('different: 1')})",
    ],
    "shapes": ["different shapes", "float[2, 1048576]", "float[4, 1048576]"],
    "hidden_error": [f"KeyError at {line_of('error: raised')}"],
    "uneven": ["rank 0 has 3 batches; rank 1 has 7 batches", "model.join()"],
    "uneven_stream": ["rank 0 has 3 batches; rank 1 has at least 4 batches"],
    "skipped_backward": ["rank 1 skipped a backward pass"],
    "slow": ["the timeout will come first", "the barrier times out in"],
    "queued_on_a_gpu": ["all_reduce #2 (train.py:88) for rank 1", line_of("queued: late")],
    "goes_on": ["for rank 1"],
    "beside_a_short_timeout": ["the recv times out in 10.0 h"],
    "own_timeout": ["the monitored_barrier times out in 10.0 h"],
}
# The main suite has time for these. tests/frameworks/check_ranks_without_launcher.py has the rest.
QUICK_RUN = ["one_of_eight", "hidden_error", "uneven", "different", "dead", "skipped_backward"]
QUICK_RUN += ["queued_on_a_gpu"]
QUICK_WHY = ["hidden_error", "stuck_item"]


def lacks(text, expected, pid):
    return [part for part in expected if part.replace("{pid}", str(pid)) not in text]


def check_run(tmp_path, subtests, scenes):
    with started(tmp_path, [*RUN, "--notice-after", "4", SCENES, *scenes]) as job:
        for scene in scenes:
            launcher, pid = job.fault(scene)
            expected = IN_BOTH_MODES.get(scene, []) + UNDER_RUN.get(scene, [])

            def is_told(launcher=launcher, pid=pid, expected=expected):
                # On a loaded machine an early notice may be of the start, or lack the look.
                told = (e["message"] for e in job.events("rank_stall") if e["pid"] == launcher)
                return any(not lacks(text, expected, pid) for text in told)

            with subtests.test(scene):
                job.wait_for(is_told, f"a notice with {expected}")
        if "goes_on" in scenes:
            (tmp_path / "go on").touch()
            launcher, _ = job.fault("goes_on")
            job.wait_for(lambda: launcher in [e["pid"] for e in job.events("job_resumed")], "that")
        if "shapes" in scenes:  # Under `unstuck run`, `why` has the recorder's facts too.
            assert "float[4, 1048576]" in unstuck("why", job.fault("shapes")[0]).stdout
    assert not job.events("watchdog_failed")


def check_why(tmp_path, subtests, scenes):
    def check(scene):
        launcher, pid = job.fault(scene)
        asked = pid if scene in ("one_of_eight", "hidden_error") else launcher

        def is_named():
            screen = unstuck_python("-m", "unstuck", "why", asked, "--seconds", 2)
            first = screen.partition("\n\n")[0] + "\n"
            return not lacks(first, [*IN_BOTH_MODES[scene], "timeout"], pid) and first

        # The other ranks may still be on their way to the collective.
        assert "let it run" not in job.wait_for(is_named, f"an answer with {IN_BOTH_MODES[scene]}")

    with started(tmp_path, [sys.executable, SCENES, *scenes]) as job:
        side_by_side(check, scenes, subtests)
        if "both_receive" in scenes:
            ranks = why(job.fault("both_receive")[0])["ranks"]
            assert [(rank["number"], rank["call"]["peer"]) for rank in ranks] == [(0, 1), (1, 0)]
