"""Hangs: the parent waits for a child, which waits for the parent to read its output."""

import subprocess
import sys


def export():
    child = subprocess.Popen([sys.executable, __file__, "child"], stdout=subprocess.PIPE)
    child.wait()
    return child.stdout.read()


def print_table():
    table = "name,score\n" * 100_000
    print("exporting", file=sys.stderr, flush=True)
    print(table)


if __name__ == "__main__":
    print_table() if sys.argv[1:] else export()
