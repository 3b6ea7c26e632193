"""What takes the watchdog's real times: the default limits, and half a minute of healthy work."""

import json
import os
import re
import signal
import time

import psutil
import pytest
import support
from watched_jobs import PARENT, SOCKET, all_of, started, waits
from why_targets import side_by_side, unstuck

pytestmark = support.linux_only


def stand(job):
    """Returns when the job has stood for over 30 s, and the watchdog has had its look."""
    job.watchdog_is_ready()
    time.sleep(35)
    support.wait_until(lambda: not psutil.Process(job.watchdog).children())
    time.sleep(1)


def ended_by(folder, number, send, *flags, words):
    with started(folder, SOCKET, *flags) as job:
        stand(job)
        assert not job.events("job_stall")
        send(job.process.pid, number)
        assert job.finish() == -number
        assert "job.py:6" in job.told("job_killed")["message"]
        assert any(word in job.stderr for word in words)


def sigterm(folder):
    ended_by(folder, signal.SIGTERM, os.kill, words=["by SIGTERM", "abruptly"])


def sigkill_to_the_group(folder):
    ended_by(folder, signal.SIGKILL, os.killpg, words=["by SIGKILL", "abruptly"])


def sigterm_to_a_parent(folder):
    ended_by(folder, signal.SIGTERM, os.kill, PARENT, words=["by SIGTERM"])


def sigterm_with_a_clean_up(folder):
    handler = "lambda *_: ([time.sleep(1) for _ in range(7)], sys.exit(143))"
    with started(folder, waits(f"import signal, time; signal.signal(15, {handler})")) as job:
        stand(job)
        job.process.terminate()
        assert job.finish() == 143
        if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15):
            assert "job.py:4" in job.told("job_killed")["message"]


def a_scheduler_signals_every_process(folder):
    with started(folder, SOCKET) as job:
        stand(job)
        os.kill(job.watchdog, signal.SIGTERM)
        assert "got SIGTERM" in job.told("job_killed")["message"]


def a_job_that_advances_is_asked_and_then_cut_short(folder):
    steps = "import time\nfor epoch in range(50):\n    for batch in range(20): time.sleep(0.2)"
    with started(folder, waits(steps), PARENT) as job:
        stand(job)
        position = json.loads(unstuck("why", job.pid, "--json").stdout)["position"]
        # The look alone is too short to see two epochs end.
        assert position["levels"][0]["per_second"] == pytest.approx(0.25, rel=0.5)
        job.process.terminate()
        assert job.finish() == -signal.SIGTERM
        event = job.told("job_cut_short")
    assert re.search(r"by SIGTERM after .*: epoch \d+ of 50, .* left\n.*--time=0:", job.stderr)
    assert event["position"]["levels"][0]["done"] >= position["levels"][0]["done"] > 0


def a_pause_that_ends_by_itself_is_silent(folder):
    with started(folder, waits()) as job:
        stand(job)
        assert (job.finish(), job.stderr) == (0, "")


def a_dead_end_is_told_long_before_the_limit(folder):
    before = "import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()"
    with started(folder, waits(before)) as job:
        assert job.told()["verdict"] == "deadlocked"


def test_the_default_limits(tmp_path, subtests):
    cases = [sigterm, sigkill_to_the_group, sigterm_to_a_parent, a_scheduler_signals_every_process]
    cases += [a_pause_that_ends_by_itself_is_silent, a_dead_end_is_told_long_before_the_limit]
    cases += [sigterm_with_a_clean_up, a_job_that_advances_is_asked_and_then_cut_short]
    all_of(cases, tmp_path, subtests)


START = """\
import asyncio, concurrent.futures, http.server, multiprocessing, os, queue, socket, subprocess
import sys, threading, time, urllib.request
print(os.getpid(), 0, flush=True)
def serve(delay):
    class Slow(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(delay)
            self.send_response(204)
            self.end_headers()
        def log_message(*_): pass
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Slow)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address
end = time.monotonic() + 40
"""
HEALTHY = {
    "one sleep": "time.sleep(40)",
    "an idle server": """
server = http.server.HTTPServer(("127.0.0.1", 0), None)
threading.Timer(40, os._exit, [0]).start()
server.serve_forever()""",
    "an idle asyncio server": """
async def main():
    server = await asyncio.start_server(print, "127.0.0.1", 0)
    await server.serve_forever()
threading.Timer(40, os._exit, [0]).start()
asyncio.run(main())""",
    "a person at a terminal": """
os.dup2(os.openpty()[1], 0)
threading.Timer(40, os._exit, [0]).start()
input()""",
    "a while loop that counts": """
step = total = 0
while step < 800:
    total += sum(range(step))
    time.sleep(0.05)
    step += 1""",
    "a while loop that writes": """
with open("results", "w") as results:
    while time.monotonic() < end:
        time.sleep(1)
        results.write("row")
        results.flush()""",
    "slow steps": "for _ in range(6): time.sleep(7)",
    "requests in a while loop": """
url = "http://%s:%d" % serve(1)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while time.monotonic() < end:
    opener.open(url, timeout=60).read()""",
    "an asyncio crawler": """
async def crawl(address):
    while time.monotonic() < end:
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"GET / HTTP/1.0\\r\\n\\r\\n")
        await reader.read()
        writer.close()
async def main(address):
    await asyncio.gather(crawl(address), crawl(address))
asyncio.run(main(serve(1)))""",
    "asyncio tasks that count": """
async def count():
    for _ in range(80):
        await asyncio.sleep(0.5)
asyncio.run(count())""",
    "a thread pool": """
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    concurrent.futures.wait([pool.submit(time.sleep, 1) for _ in range(80)])""",
    "a consumer that polls its queue": """
items = queue.Queue()
def produce():
    while True:
        time.sleep(1)
        items.put(1)
threading.Thread(target=produce, daemon=True).start()
while time.monotonic() < end:
    try:
        items.get(timeout=0.3)
    except queue.Empty:
        pass""",
    "a parent that polls": """
child = subprocess.Popen([sys.executable, "-c", "import time\\nfor _ in range(40): time.sleep(1)"])
while child.poll() is None:
    time.sleep(0.2)""",
}


def test_no_false_alarm(tmp_path, subtests):
    def check(name):
        # A step and a pause of the machine must together stay within the limit.
        flags = "--notice-after=12", "--exit-if-stuck=16"
        with started(tmp_path / name, START + HEALTHY[name], *flags) as job:
            assert (job.finish(), job.stderr) == (0, "")

    side_by_side(check, HEALTHY, subtests)
