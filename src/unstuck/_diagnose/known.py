"""The one table of what we know about other people's code. Rules see only its roles.

A row names a file, or a folder if it ends in "/", from the top of the standard library or of
site-packages. Code without Python frames has a name in angle brackets: `<time>` is a built-in
module or type, `<lib:gomp>` a native library, and `<run:ssh>` a program.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from unstuck._core.frames import Frame
from unstuck._diagnose.snapshot import Frames, WaitKind
from unstuck._os.stacks import origin
from unstuck._report.text import short_name

# What a call in a loop does.
CallRole = Literal["pause", "log", "clock", "draw", "pure", "asks", "exists", "watches", "takes"]
Role = Literal[
    # What a process or a thread is for.
    "work loop", "pool thread", "pool task", "pool service", "feeder", "housekeeping", "helper",
    "proxy server", "server", "request", "starting", "preparing", "started", "timer", "debugger",
    "own thread", "unseen", "collector", "manager", "broken pool", "spins",
    # What runs the user's tests and cells.
    "harness", "suite", "test", "kernel", "cell", "cell task", "blocking cell", "timed cell",
    "prompt", "no test", "thread wrapper", "shell escape",
    # What it waits in.
    "workers", "program", "pool result", "launch", "connection", "proxy call", "join", "exit",
    "exit hooks", "event", "queue", "shared queue", "shared lock", "future", "futures",
    "import lock", "lock file", "connection pool", "retries", "database", "elsewhere", "nap",
    "loses threads", "system call",
    # asyncio
    "asyncio", "event loop", "main task", "callback", "task thread", "task child", "task wait",
    "as completed", "time limit", "child watcher", "wakes a task",
    # Ranks
    "collective", "backward", "unnamed collective", "hides collective", "GPU sync", "joining",
    "spawned rank", "rendezvous", "operator", "distributed", "blocking transfer", "compiles",
    "averages", "stream",
    # How far it has come, and calls that are a long piece of work.
    "counts", "limit", "bar", "maps", "long",
    CallRole,
]  # fmt: skip


@dataclass(frozen=True)
class Counts:
    """Expressions over a function's variables, as `collect/numbers.py` reads them."""

    done: str = ""
    total: str = ""
    left: str = ""
    first: str = ""
    began: str = ""  # by time.time()
    moved_at: str = ""
    kind: Literal["loop", "flat", "pool"] = "loop"


@dataclass(frozen=True)
class Row:
    file: str
    functions: str  # Empty means all of them.
    role: Role
    words: str = ""
    fix: str = ""
    reads: str = ""  # the variables that count its progress, or that hold its path
    wait: WaitKind | None = None  # for systems that do not say
    counts: Counts | None = None  # Of a function's rows, the first that can be read is used.


def _rows(role: Role, places: str, wait: WaitKind | None = None) -> Iterable[Row]:
    """`places` is like "a.py f g, b.py"."""
    for place in places.split(","):
        file, *functions = place.split()
        yield Row(file, " ".join(functions), role, wait=wait)


def _counts(place: str, name: str, done: str, total: str, **more: Any) -> Row:
    file, _, functions = place.partition(" ")
    role = more.pop("role", "counts")
    return Row(file, functions, role, name, counts=Counts(done, total, **more))


def _bar(place: str, bar: str, done: str = "", **more: Any) -> Row:
    times = {"began": f"{bar}.start_t", "moved_at": f"{bar}.last_print_t"}
    done, first = done or f"{bar}.n", f"{bar}.initial"
    return _counts(place, "", done, f"{bar}.total", first=first, **times, **more)


BACKWARD, FORWARD = "a backward pass", "DDP's forward pass"
_POOL, _EXECUTOR = "multiprocessing/pool.py", "concurrent/futures/process.py"
_FUTURES, _THREADS = "concurrent/futures/_base.py", "concurrent/futures/thread.py"
_QUEUES, _SYNC = "multiprocessing/queues.py", "multiprocessing/synchronize.py"
_LOADER, _LOKY = "torch/utils/data/dataloader.py", "loky/process_executor.py"
_C10D, _DDP = "torch/distributed/distributed_c10d.py", "torch/nn/parallel/distributed.py"
_SHELL = "IPython/core/interactiveshell.py"
_SPAWN = "start workers from multiprocessing.get_context('spawn')"
_SPAWN_EXECUTOR = "give the executor mp_context=multiprocessing.get_context('spawn')"
_SPAWN_LOADER = "give the DataLoader multiprocessing_context='spawn'"
_END_MARKER = "have the producer put an end marker in a `finally`"
_DRAIN = "keep its consumer alive, or have that drain the queue before it ends"
_TASK_DONE = "have the consumer call task_done() in a `finally`, and keep it alive"
_RELEASE = "look for an acquire() whose release() was skipped; `async with` is safer"
_USED_UP = "a pool of connections that is used up"
_CLOSE_RESPONSES = "read or close each response, best with `with`, to give its connection back"
_COMMIT = "if that one is in a transaction, it may hold a lock: commit or close it first"
_IN_WORKER = "open the video in the worker, at its first item, and not before the fork"
_NUMBA = "set NUMBA_THREADING_LAYER=workqueue, or run no parallel function before the fork"
_OPENMP = "keep workers to one thread (OMP_NUM_THREADS=1, no set_num_threads above 1)"
_GRPC = "make each worker's channel in that worker, with none open in the parent at the fork"
_SAVE = "saving a checkpoint is a collective: call it on all ranks, and one of them will write"
_METRIC = "a synced metric is a collective: compute and log it on all ranks, or turn syncing off"
_LAUNCHERS = """ssh mpirun mpiexec mpiexec.hydra prterun orterun sbatch salloc qsub bsub pdsh docker
    podman kubectl"""
_MODULE = (
    "DDP's forward pass broadcasts the module's buffers, even under no_grad: to evaluate on some"
    " ranks only, call `model.module`"
)

_DRAWN = "taken(self._sampler_iter)"
_KERAS = [f"keras/src/backend/{name}/trainer.py" for name in ("torch", "jax", "tensorflow")]
_LIGHTNING = "lightning/pytorch", "pytorch_lightning"

# fmt: off
TABLE = (
    Row(_POOL, "worker", "work loop", "Pool worker", _SPAWN, reads="job i"),
    Row(_EXECUTOR, "_process_worker", "work loop", "executor worker", _SPAWN_EXECUTOR,
        reads="call_item.work_id"),
    Row(_LOKY, "_process_worker", "work loop", "executor worker", reads="call_item.work_id"),
    Row("torch/utils/data/_utils/worker.py", "_worker_loop", "work loop", "loader worker",
        _SPAWN_LOADER, reads="idx"),
    Row("unstuck/_loader/worker/", "", "work loop", "worker", _SPAWN_LOADER),
    Row("unstuck/_worker/worker.py", "", "work loop", "worker", _SPAWN),
    Row(_THREADS, "_worker", "pool thread"),
    Row(_THREADS, "run", "pool task", reads="self"),
    Row("sched.py", "run", "pool task", reads="time"),
    Row(_POOL, "_handle_tasks", "pool service"),
    Row(_POOL, "_handle_results", "pool service", reads="job i"),
    Row(_POOL, "_handle_results", "collector"),
    Row(_POOL, "_handle_workers", "spins"),  # It does so for as long as a result lies unread.
    Row(_EXECUTOR, "run", "manager"),
    Row(_EXECUTOR, "terminate_broken", "broken pool"),
    Row(_QUEUES, "_feed", "feeder"),
    *_rows("housekeeping", f"{_POOL} _handle_workers, {_EXECUTOR} run, {_LOKY} run,"
           f" {_QUEUES} _feed, tqdm/_monitor.py, logging/handlers.py _monitor"),
    *_rows("helper", "multiprocessing/resource_tracker.py, multiprocessing/semaphore_tracker.py,"
           " loky/backend/resource_tracker.py, multiprocessing/forkserver.py,"
           " unstuck/_worker/keeper.py, unstuck/_child/keeper.py"),
    Row("multiprocessing/managers.py", "serve_forever serve_client", "proxy server"),
    Row("multiprocessing/managers.py", "_callmethod", "proxy call"),
    *_rows("server", "socketserver.py serve_forever, asyncio/base_events.py serve_forever,"
           " grpc/_server.py wait_for_termination,"
           " uvicorn/server.py main_loop, aiohttp/web.py _run_app"),
    Row("socketserver.py", "finish_request", "request"),
    *_rows("starting", "multiprocessing/spawn.py, unstuck/_worker/spawned.py"),
    Row("multiprocessing/spawn.py", "prepare", "preparing"),
    Row("multiprocessing/process.py", "_bootstrap", "started", fix=_SPAWN),
    Row("unstuck/_worker/worker.py", "", "started"),
    Row("threading.py", "run", "timer"),
    Row("bdb.py", "", "debugger"),
    Row("aiosqlite/core.py", "_connection_worker_thread", "own thread",
        fix="close each connection: `await connection.close()`, or `async with`"),
    Row("unstuck/_worker/sampler.py", "_run", "unseen"),
    Row("unstuck/_watchdog/ranks/helper.py", "_run", "unseen"),
    Row("unstuck/_plugins/ipython.py", "_show_answers", "unseen"),

    Row("_pytest/main.py", "pytest_runtestloop", "suite"),
    Row("_pytest/runner.py", "call_and_report", "test", reads="item._id._str_cache item._nodeid"),
    Row("_pytest/runner.py", "collect_one_node", "harness", reads="collector"),
    *_rows("harness", "_pytest/, pluggy/, xdist/, execnet/, ipykernel/, IPython/core/"),
    Row("xdist/dsession.py", "loop_once", "workers"),
    *_rows("no test", "xdist/remote.py get, execnet/gateway_base.py integrate_as_primary_thread"),
    Row("execnet/gateway_base.py", "_thread_receiver", "unseen"),
    Row("ipykernel/kernelapp.py", "start", "kernel"),
    Row("ipykernel/kernelbase.py", "_input_request", "prompt"),
    Row("ipykernel/ipkernel.py", "", "thread wrapper"),  # Version 6 puts one around `Thread.run`.
    Row(_SHELL, "run_code", "cell"),
    Row(_SHELL, "run_cell_async", "cell task"),
    Row("IPython/core/async_helpers.py", "_pseudo_sync_runner", "blocking cell"),
    *(Row("IPython/utils/_process_posix.py", "system", role) for role in ("workers", "program")),
    Row("IPython/utils/_process_posix.py", "system", "shell escape",
        fix="a cell cannot answer it: pass a flag that skips the question, or pipe the answer in"),
    Row("IPython/core/magics/execution.py", "time", "timed cell"),
    *_rows("unseen", "ipykernel/iostream.py _thread_main _watch_pipe_fd, ipykernel/heartbeat.py,"
           " ipykernel/control.py, ipykernel/thread.py run, ipykernel/parentpoller.py,"
           " IPython/core/history.py run"),

    Row(_POOL, "wait", "pool result", reads="self._number_left"),
    Row(_POOL, "next", "pool result", reads="self._index"),
    Row(_FUTURES, "as_completed", "futures", reads="pending"),
    Row(_FUTURES, "wait", "futures", reads="waiter.finished_futures"),
    Row(_FUTURES, "result exception", "future"),
    Row(_FUTURES, "result_iterator", "workers", reads="fs"),
    Row(_EXECUTOR, "shutdown", "workers", reads="self._pending_work_items"),
    Row(_LOADER, "_next_data", "workers", reads="self._rcvd_idx"),
    Row("joblib/parallel.py", "_retrieve", "workers", reads="self.n_completed_tasks"),
    *_rows("workers", f"{_POOL}, {_EXECUTOR}, {_FUTURES}, {_LOADER}, joblib/parallel.py,"
           " multiprocessing/managers.py, multiprocessing/process.py join, subprocess.py _wait,"
           " torch/distributed/elastic/, torch/multiprocessing/spawn.py join, unstuck/_pools/,"
           " unstuck/_loader/, unstuck/_map/, unstuck/_supervisor/"),
    *_rows("program", "subprocess.py, multiprocessing/process.py join"),
    *_rows("launch", "multiprocessing/popen_spawn_posix.py, multiprocessing/popen_spawn_win32.py"),
    Row("multiprocessing/connection.py", "", "connection", wait="pipe"),
    Row("threading.py", "join", "join", "for a thread to end"),
    Row("threading.py", "_shutdown", "exit", "for a thread to end"),
    Row("multiprocessing/util.py", "_exit_function", "exit hooks"),
    Row("threading.py", "wait acquire", "event", "on an event, condition or semaphore"),
    Row("queue.py", "get", "queue", "for an item from a queue", _END_MARKER, reads="self.queue"),
    Row("queue.py", "put", "queue", "for room in a full queue", _DRAIN, reads="self.queue"),
    Row("queue.py", "join", "queue", "for a queue's items to be done", _TASK_DONE,
        reads="self.unfinished_tasks"),
    Row(_QUEUES, "get", "shared queue", "for an item from a multiprocessing queue", _END_MARKER),
    Row(_QUEUES, "put", "shared queue", "to put an item in a multiprocessing queue", _DRAIN),
    Row(_QUEUES, "join", "shared queue", "for a multiprocessing queue's items to be done",
        _TASK_DONE),
    Row(_SYNC, "wait", "shared lock", "on a multiprocessing Event, Condition or Barrier"),
    Row(_SYNC, "__enter__", "shared lock",
        fix="a process that is killed leaves its lock held: look for one, and start anew"),
    Row("importlib/_bootstrap.py", "acquire", "import lock"),
    Row("filelock/", "", "lock file", reads="lock_filename self._context.lock_file"),
    Row("fasteners/process_lock.py", "acquire", "lock file", reads="self.path"),
    Row("torch/utils/file_baton.py", "wait", "lock file", reads="self.lock_file_path"),
    Row("aiohttp/connector.py", "_wait_for_available_connection", "connection pool", _USED_UP,
        _CLOSE_RESPONSES),
    Row("urllib3/connectionpool.py", "_get_conn", "connection pool", _USED_UP, _CLOSE_RESPONSES),
    *(Row(f"httpcore{two}/_{kind}/connection_pool.py", "wait_for_connection", "connection pool",
          _USED_UP, _CLOSE_RESPONSES) for two in ("", "2") for kind in ("sync", "async")),
    Row("sqlalchemy/pool/impl.py", "_do_get", "connection pool", _USED_UP,
        "close each session and connection, best with `with`"),
    *_rows("retries", "tenacity/, backoff/, urllib3/util/retry.py, botocore/waiter.py"),
    *(Row(place, "", "database", fix=_COMMIT) for place in
      ("<lib:pq>", "<lib:psycopg>", "psycopg/", "asyncpg/", "pymysql/", "sqlalchemy/engine/")),
    Row("<lib:sqlite>", "", "database", "SQLite"),
    Row("<run:srun>", "", "elsewhere", "srun", "watch it where it runs: `srun unstuck run ...`"),
    *(Row(f"<run:{name}>", "", "elsewhere", name) for name in _LAUNCHERS.split()),
    Row("ray/", "", "elsewhere", "Ray"),
    Row("distributed/client.py", "", "elsewhere", "Dask"),
    Row("submitit/", "", "elsewhere", "submitit"),
    Row("py4j/", "", "elsewhere", "Java"),
    Row("<run:sleep>", "", "nap"),

    Row("fsspec/asyn.py", "", "loses threads", "fsspec",
        "open the file system and its files in the worker, with skip_instance_cache=True"),
    *(Row(place, "", "loses threads", "gRPC", _GRPC, wait="events")
      for place in ("grpc/", "<lib:cygrpc>")),
    *(Row(place, "", "loses threads", "polars", "run no polars in the parent before it forks")
      for place in ("polars/", "<lib:polars>")),
    *(Row(f"<lib:{name}>", "", "loses threads", "numba", _NUMBA)
      for name in ("omppool", "tbbpool", "workqueue")),
    *(Row(f"<lib:{name}>", "", "loses threads", "FFmpeg's decoder", _IN_WORKER)
      for name in ("avcodec", "avutil", "swscale")),
    *(Row(f"<lib:{name}>", "", "loses threads", "OpenCV",
          "call cv2.setNumThreads(0) in the parent, before its first use of OpenCV")
      for name in ("cv2", "opencv_core")),
    *(Row(f"<lib:{name}>", "", "loses threads", "OpenMP", _OPENMP)
      for name in ("omp.", "omp-", "gomp", "iomp")),
    Row("<lib:tbb>", "", "loses threads", "TBB", "run no parallel code before the fork"),
    Row("<lib:tokenizers>", "", "loses threads", "tokenizers", "set TOKENIZERS_PARALLELISM=false"),

    Row("asyncio/", "", "asyncio"),
    *_rows("event loop", "asyncio/base_events.py run_forever"),
    *_rows("main task", "asyncio/base_events.py run_until_complete, asyncio/runners.py run"),
    *_rows("wakes a task", "<_asyncio.Future> set_result, asyncio/locks.py set release,"
           " asyncio/queues.py put_nowait"),
    Row("asyncio/events.py", "_run", "callback"),
    Row("asyncio/threads.py", "to_thread", "task thread"),
    Row("asyncio/subprocess.py", "wait communicate", "task child"),
    Row("asyncio/tasks.py", "_wait_for_one", "as completed"),
    Row("asyncio/tasks.py", "wait_for _wait", "time limit"),
    Row("asyncio/unix_events.py", "", "child watcher"),
    Row("asyncio/queues.py", "get", "task wait", "for an item from a queue", _END_MARKER),
    Row("asyncio/queues.py", "put", "task wait", "for room in a full queue", _DRAIN),
    Row("asyncio/queues.py", "join", "task wait", "for a queue's items to be done", _TASK_DONE,
        reads="self._unfinished_tasks"),
    Row("asyncio/locks.py", "acquire", "task wait", "for a Lock or Semaphore", _RELEASE),
    Row("asyncio/locks.py", "wait", "task wait", "on an Event or Condition"),
    Row("asyncio/base_events.py", "wait_closed", "task wait",
        "for a server and all its connections to close",
        "after the server's close(), close each connection that it has accepted"),

    *_rows("collective", f"{_C10D}, torch/distributed/rendezvous.py"),
    *_rows("backward", "torch/autograd/graph.py, torch/autograd/__init__.py"),
    *_rows("unnamed collective", f"torch/distributed/utils.py, {_DDP},"
           " torch/distributed/_functional_collectives.py"),
    *_rows("GPU sync", "torch/cuda/__init__.py, torch/_tensor_str.py"),
    Row(_C10D, "send recv", "blocking transfer"),
    *_rows("compiles", "torch/_dynamo/convert_frame.py, torch/_inductor/async_compile.py,"
           " torch/_inductor/compile_fx.py compile_fx compile_fx_inner,"
           " torch/_inductor/runtime/triton_heuristics.py autotune_to_one_config"),
    # These read the group over which gradients are averaged, and the modules that are trained.
    Row(_DDP, "DistributedDataParallel", "averages", "DDP",
        reads="self.process_group self.module"),
    Row("torch/distributed/fsdp/fully_sharded_data_parallel.py", "FullyShardedDataParallel",
        "averages", "FSDP", reads="self.process_group self._fsdp_wrapped_module"),
    Row("torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py", "FSDPParamGroup", "averages",
        "FSDP", reads="self.mesh_info.shard_process_group self.modules"),
    Row("datasets/iterable_dataset.py", "IterableDataset", "stream",
        fix="wrap it in datasets.distributed.split_dataset_by_node(dataset, rank, world_size)"),
    Row("webdataset/pipeline.py", "DataPipeline", "stream",
        fix="split its shards with webdataset.split_by_node, as `nodesplitter=` or as a stage"),
    Row("torch/utils/data/datapipes/datapipe.py", "IterDataPipe", "stream",
        fix="add .sharding_filter() to it"),
    Row("torch/utils/data/dataset.py", "IterableDataset", "stream",
        fix="in its __iter__, keep every nth file or row, going by the rank and the world size"),
    Row("torch/_ops.py", "", "operator"),
    Row("torch/distributed/", "", "distributed"),
    Row(_C10D, "init_process_group", "joining"),
    Row("torch/multiprocessing/spawn.py", "_wrap join", "spawned rank"),
    Row("torch/distributed/elastic/agent/server/api.py", "_rendezvous", "rendezvous"),
    *(Row(place, "", "hides collective", "a synced metric", _METRIC)
      for place in ("torchmetrics/", "logger_connector/result.py", "ignite/metrics/")),
    Row("torch/distributed/checkpoint/", "", "hides collective", "a checkpoint", _SAVE),
    *(Row(file, functions, "hides collective", "a checkpoint", _SAVE) for file, functions in (
        ("trainer/trainer.py", "save_checkpoint"),
        ("accelerate/accelerator.py", "save_state save_model"),
        ("transformers/trainer.py", "_save_checkpoint save_model"),
        ("deepspeed/runtime/engine.py", "save_checkpoint"))),
    Row("torch/nn/modules/batchnorm.py", "", "hides collective", "SyncBatchNorm"),
    Row(_DDP, "__init__", "hides collective", "DDP's constructor",
        "wrap the model in DDP on all ranks"),
    Row(_DDP, "_pre_forward _sync_buffers _sync_module_buffers", "hides collective", FORWARD,
        _MODULE),
    Row("torch/autograd/__init__.py", "backward", "hides collective", BACKWARD),
    Row("torch/distributed/fsdp/", "", "hides collective", "FSDP"),

    _bar("tqdm/std.py __iter__", "self", "n"),
    _bar("tqdm/std.py update", "self", role="bar", kind="flat"),
    _bar("tqdm/std.py inner", "t", kind="flat"),
    _bar("datasets/arrow_dataset.py map", "pbar", kind="flat"),
    # Of what a loader has drawn from its sampler, the part that is not prefetched has been taken.
    _counts(f"{_LOADER} __next__", "batch", f"{_DRAWN} * self._num_yielded // self._send_idx - 1",
            "len(self._sampler_iter)"),
    _counts(f"{_LOADER} __next__", "batch", "self._num_yielded - 1",
            "not len(self._sampler_iter) and self._send_idx"),
    _counts(f"{_LOADER} __next__", "batch", f"{_DRAWN} - 1", "len(self._sampler_iter)"),
    _counts(f"{_LOADER} __next__", "item", "taken(self._dataset_fetcher.dataset_iter) - 1",
            "len(self._dataset_fetcher.dataset_iter)", kind="flat"),
    _counts(f"{_LOADER} __next__", "batch", "self._num_yielded - 1", ""),
    _counts("torch/utils/data/sampler.py __iter__", "batch",
            "-(-taken(sampler_iter) // self.batch_size) - 1",
            "-(-len(sampler_iter) // self.batch_size)"),
    _counts(f"{_POOL} wait", "task", "", "-(-len(self._value) // self._chunksize)",
            left="self._number_left", kind="pool"),
    *(_counts(f"{_POOL} next", "task", "self._index + len(self._unsorted) - len(self._items)",
              total, kind="pool") for total in ("self._length", "")),
    _counts(f"{_POOL} join", "task", "", "", left="len(self._cache)", kind="flat"),
    _counts(f"{_FUTURES} as_completed", "task", "", "total_futures", left="len(fs)", kind="pool"),
    _counts(f"{_FUTURES} wait", "task", "len(done) + len(waiter.finished_futures)", "len(fs)",
            kind="pool"),
    _counts(f"{_FUTURES} result_iterator", "task", "", "", left="len(fs) + 1", kind="pool"),
    _counts(f"{_EXECUTOR} shutdown", "task", "", "self._queue_count",
            left="len(self._pending_work_items)", kind="pool"),
    _counts(f"{_THREADS} shutdown", "task", "", "", kind="pool",
            left="len(self._work_queue) + len(self._threads) - 1"),
    _counts("queue.py join", "item", "", "", left="self.unfinished_tasks", kind="flat"),
    *(_counts(f"joblib/parallel.py {function}", "task", "self.n_completed_tasks",
              "self.n_tasks or len(self._original_iterator) or self.n_dispatched_tasks",
              began="self._start_time", kind=kind)
      for function, kind in (("_retrieve", "pool"), ("_get_sequential_output", "flat"))),
    *(_counts("transformers/trainer.py _inner_training_loop", "step", "self.state.global_step",
              "self.state.max_steps", first=first, began="start_time", kind="flat")
      for first in ("self._initial_global_step", "")),
    *(row for top in _LIGHTNING for row in (
        _counts(f"{top}/loops/fit_loop.py run", "epoch", "self.epoch_progress.current.completed",
                "self.max_epochs"),
        _counts(f"{top}/loops/fit_loop.py run", "epoch", "self.epoch_progress.current.completed",
                ""),
        _counts(f"{top}/loops/fit_loop.py run", "step", "self.epoch_loop._batches_that_stepped",
                "self.epoch_loop.max_steps", role="limit", kind="flat"),
        _counts(f"{top}/loops/training_epoch_loop.py run", "batch",
                "self.batch_progress.current.completed", "self.trainer.fit_loop.max_batches",
                kind="flat"))),
    *(_counts(f"{file} fit", "epoch", "epoch", "epochs", first="initial_epoch") for file in _KERAS),
    _counts("keras/src/trainers/epoch_iterator.py __next__", "batch", "self._steps_seen - 1",
            "self.steps_per_epoch or self._num_batches", kind="flat"),
    *_rows("maps", f"{_FUTURES} map, {_EXECUTOR} map, {_POOL} imap imap_unordered"),
    *_rows("long", f"{_POOL} map starmap imap imap_unordered, {_FUTURES} map as_completed wait,"
           f" {_EXECUTOR} map submit, {_THREADS} submit, threading.py join,"
           " joblib/parallel.py Parallel,"
           " multiprocessing/process.py join, subprocess.py run call check_call check_output,"
           " transformers/trainer.py train, datasets/arrow_dataset.py map filter,"
           " datasets/dataset_dict.py map filter, sklearn/base.py wrapper,"
           " sklearn/model_selection/_validation.py cross_validate cross_val_score,"
           " unstuck/_map/api.py"),
    *(Row(f"{top}/trainer/trainer.py", "fit", "long") for top in _LIGHTNING),
    *(Row(file, "fit", "long") for file in _KERAS),

    Row("<time>", "sleep", "pause", wait="sleep"),
    Row("asyncio/tasks.py", "sleep", "pause"),
    *_rows("pause", f"threading.py wait, {_SYNC} wait"),
    *_rows("log", "<builtins> print, logging/__init__.py, tqdm/, warnings.py, <_warnings>,"
           " traceback.py, loguru/, rich/"),
    *_rows("clock", "<time> time time_ns monotonic monotonic_ns perf_counter perf_counter_ns"
           " strftime ctime, <datetime.datetime> now utcnow today, asyncio/base_events.py time"),
    *_rows("draw", "random.py, <_random.Random>, secrets.py, uuid.py uuid4, <numpy.random>,"
           " <torch> rand randn randint randperm multinomial"),
    *_rows("pure", "<builtins> len abs min max sum any all round int float str bool list tuple set"
           " dict sorted reversed isinstance repr format range enumerate zip divmod getattr, <str>,"
           " <bytes>, <int>, <float>, <list>, <tuple>, <dict>, <set>, <collections.deque>, <math>,"
           " <datetime.timedelta>, json/__init__.py loads dumps, posixpath.py join, ntpath.py join,"
           " contextlib.py suppress, pathlib.py Path, pathlib/ Path,"
           " requests/models.py json raise_for_status, httpx/_models.py json raise_for_status"),
    *_rows("exists", "genericpath.py exists isfile isdir, pathlib.py exists is_file is_dir,"
           " pathlib/ exists is_file is_dir"),
    *_rows("asks", f"threading.py is_set, {_SYNC} is_set, asyncio/locks.py is_set"),
    *_rows("watches", "threading.py is_alive active_count join, subprocess.py poll,"
           " multiprocessing/process.py is_alive exitcode active_children join,"
           f" {_POOL} ready, {_FUTURES} done running, <_asyncio.Future> done, <posix> waitpid,"
           " asyncio/queues.py empty full qsize,"
           f" queue.py empty full qsize, {_QUEUES} empty full qsize"),
    *_rows("takes", f"queue.py get get_nowait, {_QUEUES} get get_nowait, <_queue.SimpleQueue> get,"
           " asyncio/queues.py get get_nowait"),

    *_rows("system call", "threading.py, <_thread.lock>, <_thread.RLock>", "lock"),
    *_rows("system call", _SYNC, "shared lock"),
    *_rows("system call", "multiprocessing/popen_fork.py, multiprocessing/popen_spawn_win32.py,"
           " subprocess.py", "child"),
    *_rows("system call", "socket.py, ssl.py, <_socket.socket> recv recv_into recvfrom sendall"
           " connect", "socket"),
    *_rows("system call", "selectors.py, asyncio/windows_events.py", "events"),
    *_rows("system call", "<builtins> input", "terminal"),
)
# fmt: on


@dataclass(frozen=True)
class Recorders:
    """Torch's Flight Recorder, from one version on."""

    since: tuple[int, int]
    variables: tuple[str, ...] = ()  # for the size of its buffer; the first wins
    backends: tuple[str, ...] = ()  # Empty means all, each in a buffer that is asked for by name.
    is_off: bool = False  # unless a variable is set
    has_switches: bool = True  # for what a dump holds
    numbers_agree: bool = True  # If not, a send may count as a collective, on two ranks only.


RECORDER_SIZE = 2000
RECORDER_CPP_STACKS = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
# With these, NCCL's entries never end, and point to events that may have been freed.
RECORDER_SPOILERS = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
BLOCKING_BACKENDS = ("gloo", "mpi")
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
RECORDERS = (
    Recorders((0, 0)),
    Recorders((2, 3), _SIZES[1:], ("nccl",), True, has_switches=False, numbers_agree=False),
    Recorders((2, 4), _SIZES[1:], ("nccl",), True, numbers_agree=False),
    Recorders((2, 7), _SIZES[1:], ("nccl",), True),
    Recorders((2, 8), _SIZES, ("nccl", "gloo"), True),
    Recorders((2, 11), _SIZES, ("nccl", "gloo")),
    Recorders((2, 15), _SIZES),
)


def recorder_of(version: str) -> Recorders:
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2])) or (0, 0)
    return [facts for facts in RECORDERS if facts.since <= numbers][-1]


@functools.lru_cache(maxsize=8192)
def rows(file: str, function: str = "") -> tuple[Row, ...]:
    """The rows for a function, in the table's order."""
    path = re.sub(r"^<frozen (.*)>$", lambda m: m[1].replace(".", "/") + ".py", file)
    path = path if path != file or file[:1] == "<" else _from_the_top(file)
    # The multiprocess package is a copy of multiprocessing, with the same files and functions.
    path = re.sub(r"^multiprocess/", "multiprocessing/", path)
    fitting = (row for row in TABLE if not row.functions or function in row.functions.split())
    return tuple(row for row in fitting if _names(row.file, path))


def _from_the_top(file: str) -> str:
    if origin(file) != "user":
        return short_name(file)
    # Whatever the user calls a file means nothing, but torch may be a checkout.
    path = file.replace("\\", "/")
    return path[path.rindex("/torch/") + 1 :] if "/torch/" in path else ""


def _names(place: str, path: str) -> bool:
    if place.startswith(("<lib:", "<numpy")):
        return path.startswith(place[:-1])
    if place.endswith("/"):
        return path.startswith(place)
    # One package may hold a copy of another, as joblib does of loky.
    return path == place or ("/" in place and path.endswith("/" + place))


def find(frames: Iterable[Frame], *roles: Role) -> Row | None:
    """The row of the innermost frame that has one of the roles."""
    found = (row for frame in frames for row in rows(frame.file, frame.function))
    return next((row for row in found if row.role in roles), None)


def plays(frame: Frame, *roles: Role) -> bool:
    return not _roles(frame.file, frame.function).isdisjoint(roles)


@functools.lru_cache(maxsize=8192)
def _roles(file: str, function: str) -> frozenset[Role]:
    return frozenset(row.role for row in rows(file, function))


def native(libraries: Iterable[str]) -> Frames:
    """Stand-in frames for native libraries, by their files' names."""
    return tuple(
        Frame(f"<lib:{name.removeprefix('lib').lstrip('_')}>", 0, "") for name in libraries
    )


def program(command: str) -> Frames:
    """Stand-in frames for a program, and for the script that it runs."""
    return tuple(Frame(f"<run:{word.removesuffix('.exe')}>", 0, "") for word in command.split())


def is_users(frame: Frame) -> bool:
    """The script that starts a command such as torchrun is not the user's own."""
    return origin(frame.file) == "user" and not _COMMAND.search(frame.file)


def below_user(frames: Frames) -> Frames:
    """The frames that the user's innermost line has called, or all if there is no such line."""
    return tuple(itertools.takewhile(lambda frame: origin(frame.file) != "user", frames))


_COMMAND = re.compile(r"[/\\](bin|Scripts)[/\\][\w-]+(\.exe.*)?$")
