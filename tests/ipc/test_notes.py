"""Notes, which a process leaves for others to read."""

import os
import sys

import pytest

from unstuck._ipc import notes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


def test_a_note_replaces_the_last_on_its_topic_and_keeps_one_descriptor():
    notes.post("first", [1])
    open_before = len(os.listdir("/proc/self/fd"))
    notes.post("first", {"name": "é"})
    assert notes.read(os.getpid())["first"] == {"name": "é"}
    assert len(os.listdir("/proc/self/fd")) == open_before


def test_a_forked_child_does_not_speak_with_its_parents_notes():
    notes.post("first", [1])
    if not (child := os.fork()):
        os._exit(len(notes.read(os.getpid())))
    assert os.waitpid(child, 0)[1] == 0
