"""Opens the states of format 1, which release 0.1.0 wrote. It is imported only for those."""

from __future__ import annotations

import contextlib
from typing import Any

from unstuck._core.replay import NOT_RECORDED, Checkpoint
from unstuck._inspect import generators
from unstuck._ipc.released import released_digests
from unstuck._loader import restore_messages as messages
from unstuck._loader.resume.epoch_position import checkpoint_from_data
from unstuck._loader.resume.inline_state import InlineState, Orders
from unstuck._loader.worker.format_1 import Format1Check
from unstuck._loader.worker.lane import Lane
from unstuck._report.output import paragraph
from unstuck.errors import NotRepeatable


def upgrade(content: dict[str, Any]) -> None:
    """Give it the keys of today's format."""
    content |= {"sampler_changes": None, "doubt": ""}
    if not (epoch := content["epoch"]):
        return
    epoch["start"]["changes"] = None
    for lane in epoch["lanes"]:
        lane |= {"sampled_until": lane["length"], "generators": {}}
        for checkpoint in lane["marks"]:
            _upgrade_checkpoint(checkpoint)
    if inline := epoch["inline"]:
        for name in ("start", "recent", "now"):
            _upgrade_checkpoint(inline[name] or {"saved": None})
        now, start = (_recorded(inline[name]["unchecked"]) for name in ("now", "start"))
        if epoch["finished"]:
            content["doubt"] = now
            epoch["inline"] = {"end": {"checkpoint": inline["now"], "moved": []}}
        else:
            content["doubt"] = start and (now or start * content["config"]["iterable"])
            inline["format"] = 1


def _upgrade_checkpoint(data: dict[str, Any]) -> None:
    saved = data["saved"] or {}
    unchecked = saved.pop("unchecked", NOT_RECORDED if saved and not saved["own"] else "")
    data |= {"unchecked": unchecked, "is_complete": False, "unsaved": ""}


def _recorded(unchecked: str) -> str:
    return "" if unchecked == NOT_RECORDED else unchecked


def restore_inline(
    state: InlineState, lane: Lane, data: dict[str, Any], count: int, order_at: Orders
) -> None:
    """These states do not tell what training drew between batches, so a replay has to show it."""
    start, now = checkpoint_from_data(data["start"]), checkpoint_from_data(data["now"])
    assert start.saved
    start.unchecked = _recorded(start.unchecked)
    state.adopt(lane, start, count)
    check = state.checkpointer.released = Format1Check(lane)
    if lane.config.iterable:
        recent = [checkpoint_from_data(data["recent"])] if data["recent"] else []
        _restore_stream(state, [*recent, start], now, list(data["digests"]), order_at)
        state.checkpointer.released = None
        return
    assert now.saved
    unchecked = _recorded(now.unchecked)
    if not now.saved["complete"] or (now.unchecked and not data["start"]["unchecked"]):
        state.replay(start, order_at, _digest)
        if not start.unchecked and generators.get_global_state() == start.saved["random"]:
            unchecked = ""
    state.restore_to(now)
    state.checkpointer.released = None
    state.judge.accept(unchecked if check.checksums()[0] == now.whole else messages.STATE_DIFFERS)
    state.random_log.forget(count)


def _restore_stream(
    state: InlineState, starts: list[Checkpoint], now: Checkpoint, digests: list[int], at: Orders
) -> None:
    if any(state.replay(start, at, _digest) == digests for start in starts):
        return
    assert starts[-1].saved
    if generators.get_global_state() == starts[-1].saved["random"]:
        raise NotRepeatable(paragraph(messages.batch_differs("the stream", now.position, True)))
    state.random_log.forget(now.position)
    if now.saved:
        state.restore_to(now)
    else:
        state.judge.accept(messages.SHARED_GENERATOR)


def _digest(batch: object) -> int:
    with contextlib.suppress(Exception):
        return hash(tuple(released_digests(batch)))
    return 0
