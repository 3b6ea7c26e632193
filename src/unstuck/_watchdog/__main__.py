"""`python -m unstuck._watchdog ROOT PIDFD INBOX`, where -1 stands for no descriptor."""

from __future__ import annotations

import os
import sys

from unstuck import _settings as settings
from unstuck._core.stalls import Stall
from unstuck._watchdog import messages, on_stuck, output
from unstuck._watchdog.channel import Inbox
from unstuck._watchdog.job_end import JobEnd
from unstuck._watchdog.loop import Watchdog


def main(root: int, pidfd: int, inbox: int) -> int:
    reporter = settings.reporter("watchdog", None, None)
    try:
        return Watchdog(
            root,
            JobEnd(root, pidfd if pidfd >= 0 else None),
            Inbox(inbox) if inbox >= 0 else None,
            Stall(
                settings.setting("notice_after"), settings.setting("exit_if_stuck"), is_exact=False
            ),
            reporter,
        ).run()
    except Exception as error:
        output.say(reporter, "watchdog_failed", messages.failed(error))
        return 1
    finally:
        on_stuck.finish()
        output.finish()


if __name__ == "__main__":
    os._exit(main(*map(int, sys.argv[1:])))  # A thread may be blocked in a write to stderr.
