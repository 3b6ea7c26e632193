"""`python -m unstuck._watchdog.span_main ROOT`, with the board as its standard input."""

import os
import sys

from unstuck._watchdog.companion import Board, Reply

if __name__ == "__main__":
    board = Board(0)
    # It leaves its parent, whose tests may wait for all their children or count them.
    if sys.platform != "win32" and (pid := os.fork()):
        board.post(Reply(text=str(pid)))
    else:
        from unstuck._watchdog import spans  # The program does not wait for this import.

        spans.watch(int(sys.argv[1]), board)
    os._exit(0)  # A thread may be blocked in a write to stderr.
