import contextlib
import socket

import feedparser
from scene import CONTROL, SERVER, play

if CONTROL:
    socket.setdefaulttimeout(0.3)


def main():
    for feed in "data", "silent":
        with contextlib.suppress(TimeoutError):
            feedparser.parse(f"{SERVER}/{feed}")


play(main)
