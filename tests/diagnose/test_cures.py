"""Each kind of advice is given for its hang, and the program ends once it is followed."""

from pathlib import Path

from why_targets import PATIENCE, linux_only, needs_ptrace, running, side_by_side, why

pytestmark = [linux_only, needs_ptrace]
CURES = Path(__file__).with_name("cures.py")
ADVICE = {
    "skipped_release": "`with` is safer",
    "task_raised": "call its result()",
    "batch_never_fills": "a timeout",
    "lock_entered_twice": "use an RLock",
    "lock_order": "in the same order",
    "joins_under_a_lock": "release the lock before waiting",
    "unset_event": "set it in a `finally`",
    "short_barrier": "start as many",
    "no_end_marker": "end marker in a `finally`",
    "no_task_done": "task_done() in a `finally`",
    "nested_tasks": "their own pool",
    "joins_in_an_import": "move that into a function",
    "leaked_semaphore": "`async with` is safer",
    "unread_stderr": "as communicate() does",
    "tool_asks": "stdin=DEVNULL",
    "silent_server": "a timeout turns this wait into an error",
    "lock_file_left_behind": "delete it: rm ",
    "endless_poll": "give the loop a limit",
    "endless_retries": "limit its attempts",
    "thread_holds_the_exit": "daemon=True",
    "timer_holds_the_exit": "cancel() it",
    "hook_holds_the_exit": "unregister it",
    "queue_holds_the_exit": "cancel_join_thread()",
    "joined_before_its_queue_is_read": "from the queue before join()",
    "lock_copied_by_fork": "create the lock in the worker",
    "pool_made_before_the_fork": "make the object in the worker",
    "child_died": "close the child's end",
    "forgotten_breakpoint": "PYTHONBREAKPOINT=0",
}


def check(name):
    with running(f"cures.{name}-hung", script=CURES) as target:
        target.let_run(0.5)
        answer = why(target.pid)
    assert ADVICE[name] in "\n".join(answer["help"]), (answer["summary"], answer["help"])
    with running(f"cures.{name}-cured", script=CURES) as target:
        assert target.process.wait(PATIENCE) == 0


def test_the_advice_cures_the_hang(subtests):
    side_by_side(check, ADVICE, subtests)
