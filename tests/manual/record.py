"""Saves what `unstuck why` sees of the jobs that the manual asks about. Run it if they change.

A live job's answer depends on the machine's load, so the samples replay these files.
"""

import json
import lzma
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FOLDER = Path(__file__).with_name("snapshots")
ROOT = Path(__file__).resolve().parents[2]


def record(name):
    job = subprocess.Popen([sys.executable, ROOT / "examples/jobs" / name], start_new_session=True)
    with job, tempfile.TemporaryDirectory() as folder:
        try:
            time.sleep(10)
            why = [sys.executable, "-m", "unstuck", "why", str(job.pid), "--save", "saved"]
            subprocess.run(why, cwd=folder, check=True)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
        text = Path(folder, "saved").read_text()
    text = re.sub(r'"/[^"]*/lib/python', '"/env/lib/python', text)
    text = text.replace(json.dumps(sys.executable), '"/env/bin/python"')
    text = text.replace(str(ROOT), "/project")
    (FOLDER / f"{name}.json.xz").write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["count_grams.py", "forked_lock.py"]:
        record(name)
