"""The watchdog's notices, where writing them is held up."""

import json
import os
import threading

import support

from unstuck._report.output import Reporter
from unstuck._watchdog import output


@support.linux_only
def test_a_notice_that_is_held_up_is_written_before_the_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_LAST_PATIENCE", support.PATIENCE)
    os.mkfifo(log := tmp_path / "log")  # Opening it for writing waits for a reader.
    output.say(Reporter("watchdog", quiet=True, log=str(log)), "job_exit", ["it stood"])
    exiting = threading.Thread(target=output.finish)
    exiting.start()
    exiting.join(0.2)
    was_waiting, text = exiting.is_alive(), log.read_text()
    exiting.join()
    assert was_waiting and json.loads(text)["message"] == "it stood"
