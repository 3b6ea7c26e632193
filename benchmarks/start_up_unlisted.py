"""Runs start_up_trainer.py behind the import of a package that spawned workers do not share."""

import sys

import psutil  # noqa: F401
import start_up_trainer

if __name__ == "__main__":
    start_up_trainer.start_up.main(sys.argv[1], int(sys.argv[2]))
