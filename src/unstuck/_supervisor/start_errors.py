"""Turns a worker's failure to start, and the system's refusals, into errors that say why."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from unstuck._core.events import Cause, Death
from unstuck._ipc.failure import RemoteTraceback
from unstuck._os.native import processes
from unstuck._report.output import paragraph
from unstuck._supervisor import messages
from unstuck._supervisor.worker import Worker
from unstuck.errors import StartError, WorkerError


def start_error(worker: Worker, death: Death) -> BaseException:
    if worker.kill_error:
        return worker.kill_error
    failure = worker.failed.failure if worker.failed else None
    error_text = failure.summary() if failure else ""
    lines = messages.failed_start(worker.name, death, error_text, failure.trace if failure else "")
    if failure is None:
        return StartError(paragraph(lines))
    if failure.name == "KeyboardInterrupt":
        return KeyboardInterrupt()
    error = StartError(paragraph(lines))
    error.__cause__ = RemoteTraceback(failure.trace)
    return error


def memory_cause(worker: Worker, death: Death) -> str | None:
    """Why a worker that never became ready died, if it was for memory."""
    error = worker.failed.failure.summary() if worker.failed else ""
    if not death.lacked_memory(error):
        return None
    printed = death.log.strip().splitlines()[-1:]
    cause = f"raised {error}" if error else ": ".join([messages.how_it_ended(death), *printed])
    return f"one more process ran out of memory as it started, and {cause}"


def cause_of(worker: Worker, death: Death) -> Cause:
    """Classify a death. The scheduler recognises a kill at a time limit by itself."""
    if worker.kill_error is not None:
        return Cause.DEADLOCK
    lacked_memory = death.out_of_memory if worker.ready else memory_cause(worker, death)
    if worker.failed:
        return Cause.MEMORY_ERROR if lacked_memory else Cause.START_ERROR
    return Cause.OUT_OF_MEMORY if lacked_memory else Cause.CRASH


def explained(error: OSError) -> BaseException:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return WorkerError(paragraph(messages.out_of_descriptors(processes.descriptor_limit())))
    return WorkerError(f"workers cannot be started or reached: {error}")


@contextlib.contextmanager
def explaining_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise explained(error) from error
