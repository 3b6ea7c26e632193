"""Notices as on macOS, where py-spy is refused and the states of threads cannot be seen."""

import support

JOB = """
    import ctypes, multiprocessing, os, re, unstuck
    from unstuck._diagnose.collect import own_python, probe, process, pyspy
    from unstuck._diagnose.judge import activity
    from unstuck._worker import own_stack

    activity._BUSY_CORES = 0.02  # A loaded machine may never give it a quarter of a core.
    own_stack.IS_NEEDED = True
    process.open_probe = probe.PortableProbe
    pyspy.dump, own_python.find = lambda *_, **__: "refused", lambda *_, **__: None

    def waits():
        os._exit(ctypes.CDLL(None).sleep(9999))  # A signal would end this call.

    def holds_the_gil():
        re.match("(a+)+b", "a" * 99)

    seen = set()

    def see(event):
        seen.add(event["kind"] == "stall" and event["where"] and event["where"]["function"])
        if seen >= {"waits", "holds_the_gil"} or event["kind"] != "stall":
            print(event["kind"], flush=True)
            os._exit(0)

    context = multiprocessing.get_context("fork")
    with unstuck.ProcessPoolExecutor(2, context, notice_after=1, on_event=see) as pool:
        tasks = pool.submit(waits), pool.submit(holds_the_gil)
"""


@support.needs_fork
def test_a_worker_gives_its_own_line_and_its_wait_is_not_cut_short(tmp_path):
    done = support.run_script(tmp_path, JOB)
    assert done.stdout == "stall\n"
    assert "job.py:13 in waits" in done.stderr
    assert "job.py:16 in holds_the_gil" in done.stderr
