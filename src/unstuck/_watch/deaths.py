"""Puts the death of a watched worker into words, and adds them to stock's own exception."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from typing import Any

from unstuck._core.frames import Frame
from unstuck._ipc import slot
from unstuck._os.stacks import with_its_file
from unstuck._report import console, output
from unstuck._report.text import short_name
from unstuck._supervisor import messages as common
from unstuck._supervisor.deaths import read_death
from unstuck._watch import messages
from unstuck._watch.note import WorkNote, doing, text_of

SHOWS_NOTES = sys.version_info >= (3, 11)
_NOT_FOUND = "AttributeError", "ModuleNotFoundError"


@dataclass
class Loss:
    lines: list[str]
    help: str
    facts: dict[str, Any]
    phase: int
    note: WorkNote
    is_told: bool = False

    def tell(self, reporter: output.Reporter, *more: str, shown: bool = True) -> None:
        # Ctrl-C reaches the workers too, and is no fault.
        if not (self.is_told or self.note.is_interrupted):
            self.is_told = True
            reporter.say("death", [*self.lines, *more, self.help], shown=shown, **self.facts)


def loss_of(worker_slot: slot.Slot, pid: int, code: int, may_be_oom: bool) -> Loss:
    fields, note = worker_slot.fields, WorkNote.from_buffer_copy(worker_slot.spare_area())
    name, job, error = f"worker {note.number}", slot.JOBS[fields.job], text_of(note.error)
    if note.relays_crash:
        _print_crash(worker_slot.log())
    death = read_death(pid, code, worker_slot, may_be_oom=may_be_oom)
    is_starting = fields.phase == slot.STARTING and (bool(error) or not note.in_set_up)
    lacked_memory = death.lacked_memory(error) if is_starting else death.out_of_memory
    advice = messages.way_through(job, death, lacked_memory, note.has_engine)
    if is_starting:
        lines = common.failed_start(name, death, error, error)
        own_advice = next((line for line in lines if line.startswith("help:")), "")
        lines = [line for line in lines if not line.startswith("help:")]
        # Starting again would only fail again.
        if (error or not death.signal) and not lacked_memory:
            advice = "" if note.in_set_up else own_advice
    elif error:
        ended = common.died(name, replace(death, call=None), doing(fields, note))
        lines = [f"{ended}: {error}", common.place_of(death)]
        advice = messages.MAKE_IT_IMPORTABLE if error.startswith(_NOT_FOUND) else ""
    else:
        lines = [common.died(name, death, doing(fields, note)), common.place_of(death)]
        if not death.where and fields.phase != slot.IDLE:
            lines.append(_definition(note))
    if death.signal == "SIGKILL" and not lacked_memory:
        lines.append(common.cause_advice(death).removeprefix("help: "))
    facts = {"worker": name, **common.death_facts(death)}
    return Loss(lines, advice, facts, fields.phase, note)


def _definition(note: WorkNote) -> str:
    """SIGKILL leaves no line, so the function is named."""
    if not (note.function and note.file):
        return ""
    name = text_of(note.function)
    start = with_its_file(Frame(os.fsdecode(note.file), note.line, name.rpartition(".")[2]))
    return f"in {name}, defined at {short_name(start.file)}:{note.line}"


def _print_crash(log: str) -> None:
    """Faulthandler has one file, which is the slot's, so pass on what it would have printed."""
    for start in ("Fatal Python error", "Windows fatal exception"):
        if start in log:
            console.write(log[log.index(start) :])


def add_notes(error: BaseException, losses: list[Loss]) -> None:
    """The error keeps its type and text. An error that it was raised from gives these notes up."""
    losses = [loss for loss in losses if not loss.note.is_interrupted]
    texts = [loss.lines for loss in losses[:-1]] + [[*x.lines, x.help] for x in losses[-1:]]
    notes = [f"unstuck: {output.paragraph(lines)}" for lines in texts]
    if cause := vars(error.__cause__).get("__notes__") if error.__cause__ else None:
        cause[:] = [note for note in cause if note not in notes]
    known = vars(error).get("__notes__", [])
    if new := [note for note in notes if note not in known]:
        vars(error)["__notes__"] = [*known, *new]
