"""What a loader does about state that it cannot vouch for: warns at a save, refuses at a load."""

from __future__ import annotations

from dataclasses import dataclass

from unstuck._core.replay import Checkpoint
from unstuck._loader import restore_messages as messages
from unstuck._loader.backends.replays import say_unchecked
from unstuck._loader.worker.checkpoints import MOST_SAVED
from unstuck._report.output import Reporter, paragraph
from unstuck.errors import NotRepeatable


@dataclass
class Judge:
    exact: bool
    reporter: Reporter
    has_told: bool = False

    def accept(self, doubt: str) -> None:
        """Raise, or with exact=False say that the run goes on."""
        if doubt and self.exact:
            raise NotRepeatable(paragraph(messages.refused(doubt)))
        if doubt and not self.has_told:
            self.has_told = True
            say_unchecked("the loader", doubt, self.reporter)


def between_epochs(checkpoint: Checkpoint | None, share_read: float) -> str:
    """What would keep a dataset that lives on from being restored in a later epoch.

    `share_read` is the part of its first epoch after which the checkpoint was taken, or 1.
    """
    if checkpoint is None or checkpoint.has_own_state:
        return ""
    is_too_fast = checkpoint.growing and checkpoint.size > share_read * MOST_SAVED
    growth = f"{checkpoint.growing}, and may become too large to save" if is_too_fast else ""
    return checkpoint.unchecked or checkpoint.unsaved or growth
