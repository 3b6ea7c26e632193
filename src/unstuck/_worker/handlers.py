"""Notes in the slot whether the worker has a signal handler of the user's.

Such a handler can end a wait that nothing else could. The kernel's list of caught signals cannot
tell it from Python's own or ours.
"""

from __future__ import annotations

import functools
import signal
from typing import Any

from unstuck._ipc.slot import Slot

# These raise or report, and never release a lock.
_NOT_THE_USERS = "unstuck.", "torch.utils.data."


def publish_handlers(worker_slot: Slot) -> None:
    """Note the handlers that are set, and follow every later change."""
    native: Any = signal._signal  # type: ignore[attr-defined]
    set_handler = getattr(native.signal, "__wrapped__", native.signal)
    handled = {number for number in range(1, signal.NSIG) if _is_users(native.getsignal(number))}

    @functools.wraps(set_handler)
    def set_and_note(number: int, handler: object, /) -> Any:
        before = set_handler(number, handler)
        (handled.add if _is_users(handler) else handled.discard)(number)
        worker_slot.note_handled_signal(max(handled, default=0))
        return before

    worker_slot.note_handled_signal(max(handled, default=0))
    native.signal = set_and_note


def _is_users(handler: object) -> bool:
    if not callable(handler) or handler is signal.default_int_handler:
        return False
    return not str(getattr(handler, "__module__", "")).startswith(_NOT_THE_USERS)
