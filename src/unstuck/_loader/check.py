"""`unstuck.check`: a short trial of a loader, in workers, so that the loader stays as it is."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from unstuck import _settings as settings
from unstuck._inspect.walk import ObjectWalk
from unstuck._ipc import blame
from unstuck._ipc.packer import Peer
from unstuck._loader import check_report as messages
from unstuck._loader import epochs, persistent, private, raising
from unstuck._loader.backends.auto import MOST_PROCESSES
from unstuck._loader.check_report import Report
from unstuck._loader.config import users_parts
from unstuck._loader.iterator import context_of
from unstuck._loader.loader import DataLoader
from unstuck._loader.resume.sampling import Sampling
from unstuck._os import inheritance, limits
from unstuck._os.node import cores_of_rank, ranks_on_node
from unstuck._report.output import Event, lines_of
from unstuck._report.progress import Progress
from unstuck._supervisor import main_module
from unstuck._wrong_data.descriptors import open_files
from unstuck.errors import TooManyErrors

_TRIAL_SECONDS = 3.0
_TRIAL_BATCHES = 400
_HEAVY = 100e6
# An allocator that is settling grows less than this in the trial's second half.
_LEAST_GROWTH = 8e6
_WORTH_A_WORKER = 0.0003  # seconds for each batch
_WRONG_DATA = {
    *("not_sharded", "repeated_generator", "repeated_epoch"),
    *("shared_offset", "shared_connection", "stop_iteration"),
}


def check(
    loader: data.DataLoader[Any], *, all_items: bool = False, timeout: float = 60.0
) -> Report:
    """Find trouble before the long run. Neither the loader nor any random state is changed.

    With `all_items`, also read the whole dataset, and list every item that raises, crashes its
    worker, or takes more than `timeout` seconds.
    """
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"check() takes a DataLoader, not {type(loader).__name__}: wrap it in one")
    timeout = settings.checked("item_timeout", timeout, "timeout")
    report, sampling = Report(type(loader.dataset).__name__), Sampling(loader)
    random_state = sampling.random_state()
    try:
        _check_spawn(loader, report)
        if context_of(loader).get_start_method() == "fork":
            _check_fork(loader, report)
        if report.works_under_spawn or context_of(loader).get_start_method() == "fork":
            _try(loader, report, timeout, all_items)
            if all_items and not private.is_iterable_kind(loader):
                _read_all(loader, report, timeout)
    finally:
        sampling.set_random_state(random_state)
    with contextlib.suppress(Exception):  # What could not be looked at is no finding.
        _check_epochs(loader, report)
    if report.bad_items:
        listed = [(raising.shown(item.index), item.cause) for item in report.bad_items]
        report.add("bad_items", messages.bad_items(listed))
    return report


class _SizeProbe(blame.Probe):
    def __init__(self) -> None:
        super().__init__(Peer(), copy_tensors=True)
        self.nameless: dict[str, None] = {}

    def reducer_override(self, thing: Any) -> Any:
        name = getattr(thing, "__qualname__", "") if callable(thing) else ""
        if isinstance(name, str) and "<" in name:
            self.nameless[name] = None
        return super().reducer_override(thing)


def _check_spawn(loader: Any, report: Report) -> None:
    probe, objects, total = _SizeProbe(), 0, 0
    for name, part in users_parts(loader).items():
        try:
            with inheritance.sending([], None):
                packed = probe.pack(part)
        except Exception as error:
            report.works_under_spawn = False
            first, *rest = lines_of(blame.refusal(error, part, name))
            report.add("spawn", [f"under spawn (Windows, macOS), {first}", *rest])
            return
        objects, total = objects + len(packed.stream), total + packed.size()
    report.payload_bytes = total
    if objects > _HEAVY:
        report.add("payload", messages.heavy_payload(objects))
    if not isinstance(loader, DataLoader):
        script = getattr(sys.modules["__main__"], "__file__", "")
        if probe.nameless:
            report.add("spawn", messages.needs_by_value(list(probe.nameless)))
        elif (
            script and not script.endswith("__main__.py") and main_module.importable_names() is None
        ):
            report.add("spawn", messages.unguarded())


def _check_fork(loader: Any, report: Report) -> None:
    walk = ObjectWalk(users_parts(loader))
    for ref, file in open_files(walk):
        if file.readable():
            report.add("open_file", messages.open_file(ref.path, str(getattr(file, "name", ""))))
    others = [
        thread.name
        for thread in threading.enumerate()
        if thread not in (threading.current_thread(), threading.main_thread())
        and not thread.name.startswith("unstuck")
        # A notebook's and tqdm's own threads hold no lock that a dataset takes.
        and not type(thread).__module__.startswith(("ipykernel", "IPython", "tqdm"))
        and thread.name != "IOPub"
    ]
    if others:
        report.add("threads", messages.threads(others))


def _check_epochs(loader: Any, report: Report) -> None:
    """What depends on the user's loop, which a trial cannot show."""
    found = {"same_order": epochs.sampler_warning(loader)}
    if loader.persistent_workers:
        if watch := getattr(private.kept_iterator(loader), "dataset_watch", None):
            watch.compare(loader.dataset, None)
        stale = watch and watch.warning
        found["stale_attribute"] = stale or persistent.unseen_set_epoch(loader.dataset)
        found["idle_workers"] = persistent.piled_up(loader)
    for kind, lines in found.items():
        if lines:
            report.add(kind, lines)


def _first_indices(loader: Any) -> list[Any]:
    sampler, dataset = private.index_sampler(loader), loader.dataset
    try:  # It is copied, since drawing may move the sampler's own state.
        own = copy.deepcopy(sampler, {id(dataset): dataset})
    except Exception:
        own = range(len(dataset))
        if loader.batch_sampler is not None:
            own = data.BatchSampler(own, loader.batch_size or 1, drop_last=False)
    return [copy.copy(indices) for indices in itertools.islice(own, _TRIAL_BATCHES)]


def _trial_loader(loader: Any, report: Report, timeout: float, **options: Any) -> DataLoader[Any]:
    def hear(event: Event) -> None:
        if event["kind"] in _WRONG_DATA:
            report.add(event["kind"], lines_of(event["message"]))

    passing = loader.retry_on if isinstance(loader, DataLoader) else ()
    options = {"collate_fn": loader.collate_fn, "num_workers": 2, "retry_on": passing, **options}
    if isinstance(loader, DataLoader):
        options["max_processes"] = loader.max_processes
    if passing:  # An error that the loader would retry past does not make an item bad.
        options["retries"] = loader.retries
    trial: DataLoader[Any] = DataLoader(
        loader.dataset,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=2,
        quiet=True,
        on_event=hear,
        item_timeout=timeout,
        max_errors=sys.maxsize,
        worker_method="process",
        **options,
    )
    return trial


def _try(loader: Any, report: Report, timeout: float, to_the_end: bool) -> None:
    options: dict[str, Any]
    if private.is_iterable_kind(loader):
        options = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif loader.batch_sampler is None:
        options = {"batch_size": None, "sampler": _first_indices(loader), "on_error": "skip"}
    else:
        options = {"batch_sampler": _first_indices(loader), "on_error": "skip"}
    to_the_end = to_the_end and private.is_iterable_kind(loader)
    trial = _trial_loader(loader, report, timeout, **options)
    sizes = [len(batch) for batch in options.get("batch_sampler", ())]
    per_batch = sum(sizes) / len(sizes) if sizes else loader.batch_size or 1
    readings: list[tuple[int, int, float, float]] = []
    count, iterator = 0, None
    try:
        iterator = iter(trial)
        started = None
        for count, _ in enumerate(_surviving(iterator), 1):
            started = started or time.monotonic()
            over = count >= _TRIAL_BATCHES or time.monotonic() - started > _TRIAL_SECONDS
            if not count & (count - 1) or over:  # A reading is taken at each power of two.
                readings.append((count, *_reading(iterator)))
            if over and not to_the_end and count >= 2:
                break
    except Exception as error:
        report.add("error", f"the loader raises {type(error).__name__}: {error}".splitlines())
    finally:
        if iterator is not None:
            iterator.shut_down()  # type: ignore[attr-defined]
    report.bad_items, report.items_read = trial.skipped[:], round(count * per_batch)
    if readings:
        _conclude(trial, report, readings, per_batch)
    if not loader.persistent_workers and epochs.has_drawn(trial.dataset):
        _second_epoch(trial)


def _second_epoch(trial: DataLoader[Any]) -> None:
    """Only its warnings count, and its errors have been reported."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        iterator: Any = iter(trial)
        stack.callback(iterator.shut_down)
        list(itertools.islice(_surviving(iterator), 2))


def _surviving(iterator: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            yield next(iterator)
        except StopIteration:
            return
        except TooManyErrors:  # The batch had no good item, and each has been listed already.
            yield None


def _reading(iterator: Any) -> tuple[int, float, float]:
    """The largest worker's own memory, the CPU time of all, and the time."""
    pids = [handle.pid for handle in iterator.worker_handles()]
    cpu = sum(map(limits.cpu_demand, pids))
    return max([limits.private_memory(pid) or 0 for pid in pids], default=0), cpu, time.monotonic()


def _conclude(
    trial: DataLoader[Any],
    report: Report,
    readings: list[tuple[int, int, float, float]],
    per_batch: float,
) -> None:
    seconds, batches = trial._history.meter.work()
    report.seconds_per_item = seconds / max(1, batches) / per_batch
    last, middle = readings[-1], readings[max(0, len(readings) - 3)]
    report.memory_per_worker, report.memory_growth = last[1], 0.0
    if last[1] - middle[1] > _LEAST_GROWTH and middle[0] >= 4:
        report.memory_growth = (last[1] - middle[1]) / ((last[0] - middle[0]) * per_batch / 2)
        report.add("memory", messages.growing(report.memory_growth))
    cores = int(cores_of_rank())
    # CPU times are too coarse to judge a shorter trial.
    busy = (last[2] - readings[0][2]) / seconds if seconds > 0.5 else 1.0
    count = min(MOST_PROCESSES, cores if busy > 0.4 else math.ceil(cores / max(busy, 0.01)))
    fits = limits.memory_room().available // max(1, 2 * ranks_on_node() * last[1])
    report.workers = 0 if seconds / max(1, batches) < _WORTH_A_WORKER else max(1, min(count, fits))


def _read_all(loader: Any, report: Report, timeout: float) -> None:
    total = len(loader.dataset)
    workers = max(report.workers or 0, limits.usable_cores())
    step = max(1, min(64, int(0.05 / (report.seconds_per_item or 1)), total // (4 * workers)))
    reader = _trial_loader(
        loader,
        report,
        timeout,
        batch_size=step,
        collate_fn=callable,
        num_workers=workers,
        on_error="skip",
        seed_per_item=True,
        retries=0,
    )
    progress = Progress("check", total, None, settings.reporter("DataLoader", None, None), 30.0)
    done = 0
    try:
        for _ in _surviving(iter(reader)):
            progress.show(done := min(total, done + step), 0)
    finally:
        progress.close(done)
    report.bad_items, report.items_read = reader.skipped, done
