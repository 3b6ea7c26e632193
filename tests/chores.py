"""Tasks for the pools' tests. They need neither torch nor numpy."""

import os
import sys
import threading
import time

import support


def square(number):
    return number * number


def add(left, right):
    return left + right


def pid(_=None):
    return os.getpid()


def echo(thing):
    return thing


def wait_for(path, started=None):
    if started:
        started.touch()
    support.wait_until(path.exists)
    return path.name


def hang(_=None):
    time.sleep(3600)


def exit_quietly(_=None):
    sys.exit(0)


def stop_iteration(_=None):
    return next(iter(()))


def lock(_=None):
    return threading.Lock()


def die(_=None):
    support.kill()


def crash(_=None):
    support.crash()


def divide(_=None):
    return 1 / 0


class ShardError(Exception):
    def __init__(self, shard, reason):
        super().__init__(f"{shard}: {reason}")


def shard_error(_=None):
    raise ShardError("part-3", "bad checksum")


class WontUnpickle:
    def __init__(self, _=None):
        pass

    def __reduce__(self):
        return divide, ()


class Square:
    """Squares, but does `fault` on the numbers `at`, as long as the fuse lasts."""

    def __init__(self, at=(), fault=None, fuse=None, tally=None):
        self.at, self.fault, self.fuse, self.tally = at, fault, fuse, tally

    def __call__(self, number):
        if self.tally:
            self.tally.add(number)
        if number in self.at and (self.fuse is None or self.fuse.blow()):
            return self.fault()
        return number * number


_leaked = []


def leak(megabytes):
    _leaked.append(b"x" * (megabytes << 20))
    return os.getpid()
