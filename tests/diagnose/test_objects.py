"""Reading another process's objects by name, on every version of Python."""

import pytest
from why_targets import VERSIONS, find_python, needs_ptrace, running

from unstuck._diagnose.collect import own_python, pyspy
from unstuck._diagnose.collect.objects import Objects
from unstuck._diagnose.collect.remote_memory import Memory

PROGRAM = """
import time
LIMIT, UNUSED = -2**40, 1
class Plain:
    def __init__(self, path):
        self.path, self.count = path, 0
class Slotted(Plain):
    __slots__ = ("extra",)
def wait(shared):
    plain, opened, slotted = Plain("données"), Plain("b"), Slotted("c")
    vars(opened)["late"] = slotted.extra = plain
    numbers = {1, 2, 3}
    numbers.remove(2)
    table, rows, later = {"key": 7, 8: 9}, [(5,)], lambda: shared
    try:
        table[LIMIT]
    except KeyError:
        print("ready", flush=True); time.sleep(3600)
wait("cell")
"""


@needs_ptrace
@pytest.mark.parametrize("version", VERSIONS)
def test_variables_attributes_and_containers(tmp_path, version):
    script = tmp_path / "held.py"
    script.write_text(PROGRAM, encoding="utf-8")
    with running("held.main", python=find_python(version), script=script) as target:
        target.settle()
        interpreter = own_python.find(target.pid) or pyspy.dump(target.pid, 60).interpreter
        with Memory(target.pid) as memory:
            heap = Objects(memory, interpreter.version)
            (thread,) = heap.threads(interpreter.address)
            found = heap.variables(thread.frames[-1])
            assert heap.integer(found["LIMIT"]) == -(2**40) and "UNUSED" not in found
            assert "UNUSED" in heap.globals(thread.frames[-1])
            assert heap.text(found["shared"]) == "cell"
            assert heap.integer(heap.attribute(found["plain"], "count")) == 0
            assert heap.text(heap.attribute(found["opened"], "late", "path")) == "données"
            assert heap.text(heap.attribute(found["slotted"], "extra", "path")) == "données"
            assert heap.text(heap.attribute(found["slotted"], "path")) == "c"
            assert heap.attribute(found["plain"], "absent", "path") == 0
            assert heap.classes(found["slotted"]) == ["Slotted", "Plain", "object"]
            assert sorted(map(heap.integer, heap.items(found["numbers"]))) == [1, 3]
            assert heap.integer(heap.by_name(found["table"])["key"]) == 7
            assert heap.integer(*heap.items(*heap.items(found["rows"]))) == 5
            assert heap.type_name(heap.handled_exception(thread)) == "KeyError"
            assert thread.frames[-1].place.line == 18
