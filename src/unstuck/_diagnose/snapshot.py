"""What was seen of a job, as plain data. It holds none of the user's values.

Times are those of `time.monotonic()`, and frames come innermost first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from unstuck._core.frames import Frame

Frames = tuple[Frame, ...]
Obstacle = Literal["refused", "gone", "no py-spy", "not python", "unreadable"]
ThreadState = Literal["running", "sleeping", "stopped", "unknown"]
Unit = Literal["item", "batch", "task", "byte", "step"]  # Steps are a variable's, so never shown.
WaitKind = Literal[
    "lock",  # a lock that only a thread of the same process can release
    "shared lock",
    "file lock",
    "sleep",
    "signal",
    "child",
    "pipe",
    "socket",
    "listener",
    "terminal",
    "file",
    "device",
    "disk",
    "events",  # several descriptors at once
    "await",  # an asyncio task's
]
AwaitedKind = Literal["lock", "import", "GIL", "thread", "queue", "event", "future", "tasks"]


@dataclass(frozen=True, slots=True)
class Wait:
    """The system call that a thread sleeps in. The fields from `inode` on need a closer look."""

    kind: WaitKind
    target: str = ""  # a path, an address, a pid or "pipe:[inode]"
    writing: bool = False
    timed: bool | None = None  # None where the system does not say
    resumes: bool = False  # A signal with a handler does not cut it short.
    timeout: float | None = field(default=None, compare=False)  # seconds, at least
    until: float | None = field(default=None, compare=False)  # when a sleep ends
    descriptor: int = -1
    ends: tuple[tuple[int, bool], ...] = ()  # each polled descriptor, and whether for writing
    address: int = 0  # of a lock
    caller: int = 0  # the address of the native code that made the call
    stack: int = 0  # the top of the native stack
    guessed: bool = False  # from the thread's line, since the system does not say
    inode: int = 0  # of the memory that holds a shared lock
    libraries: tuple[str, ...] = ()  # the native ones between Python and the call, innermost first
    function: str = ""  # in the first of those
    peers: tuple[int, ...] = ()  # the processes at the other end, or that hold the file's lock
    unowned: bool = False  # a connection that was never accepted, or a lock file with no holder
    stream: str = ""  # "stdout" or "stderr", if the pipe is the process's
    twins: int = 0  # the process's other connections to the same address
    mount: str = ""  # the file's, with its type, if a server is behind it


@dataclass(frozen=True, slots=True)
class ThreadSample:
    """The counts are totals so far."""

    id: int
    state: ThreadState
    cpu: float = 0.0
    wakeups: int | None = None  # voluntary context switches
    preemptions: int | None = None  # involuntary ones, so that any run makes samples differ
    wait: Wait | None = None
    read: int = 0  # bytes
    written: int = 0


@dataclass(frozen=True, slots=True)
class ProcessSample:
    time: float
    cpu: float
    threads: tuple[ThreadSample, ...]  # the main thread first
    wakers: tuple[str, ...] = ()  # timers and handled signals that could end an untimed wait
    forked: bool = False  # a copy of its parent that has started no new program
    frozen: bool = False
    major_faults: int = 0
    swapped: int = 0  # bytes
    throttled: int = 0  # periods in which its cgroups ran out of quota
    quota: float | None = None  # cores
    read: int = 0  # bytes
    written: int = 0
    children: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Tally:
    """The latest run of something that counts: an iterator, a rising integer or a file's offset."""

    since: float
    until: float
    done: int | None  # None if only what is left is known
    left: int | None
    unit: Unit = "item"
    file: str = ""
    function: str = ""
    depth: int = 0  # of its frame; 0 is outermost
    line: int = 0  # of the loop that it belongs to, if that is known
    counts_turns: bool = False  # It would rise even if the turns achieved nothing.
    endless: bool = False  # It draws from a source that never runs out.
    moved: int = 0
    moved_at: float = 0.0
    readings: int = 1
    restarted: bool = False


@dataclass(frozen=True, slots=True)
class Track:
    """The changes of one variable. A value is given by the order in which it was first seen."""

    part: Literal[
        "exit",  # A loop's exit depends on it.
        "answer",  # The same, and each turn fetches it anew.
        "behind",  # It goes into the call that gives the answer.
        "item",  # The loop takes it from a stream or a queue.
        "other",  # The loop uses it in some other way.
        "handled",  # Only an `except` of the loop sets it.
        "failure",  # The same, and it is a count of tries, a pause or a random draw.
        "place",  # the thread's lines outside of all loops
        "tasks",  # a pool's own count, or the task that its worker has
        "items",  # a queue's own count
    ]
    sort: Literal["scalar", "nan", "bytes", "rich", "opaque"] = "rich"
    seen: tuple[tuple[float, int], ...] = ()
    until: float = 0.0
    drifted_at: float = 0.0  # the last change of a part that may be only a clock or a random id


@dataclass(frozen=True, slots=True)
class Loop:
    """A loop that a thread is in: the shape of its source, and what its variables did."""

    header: Frame
    last_line: int
    depth: int
    is_for: bool = False  # It ends when its iterator does.
    in_generator: bool = False
    endless: bool = False  # It has no exit.
    by_the_clock: bool = False  # Its only exits test the time.
    asks: tuple[int, ...] = ()  # the lines of the calls whose answers its exits test
    unread: bool = False  # Some answer is kept in no variable.
    draws: bool = False  # An exit tests a fresh random draw.
    watches: bool = False  # It asks whether threads, processes or futures are done.
    pauses: bool = False
    acts: int = 0  # the line of a call whose effects cannot be seen
    uses_count: bool = False  # Its count of turns goes into more than its log and its limit.
    retries: bool = False  # It goes round only through an `except`.
    catches: str = ""  # the exception that it was seen to handle, else the one that it names
    attempts: tuple[tuple[int, int], ...] = ()  # the lines of its `try` bodies
    handlers: tuple[tuple[int, int], ...] = ()
    tracks: tuple[Track, ...] = ()
    since: float = 0.0  # The thread has not been seen outside it from then on.
    has_woken: bool = False


@dataclass(frozen=True, slots=True)
class Level:
    """A loop, a pool or a library's count, whose steps divide one step of the level around it."""

    where: Frame
    name: str = "item"  # of one step
    # A "part" is a millionth of the whole, for a number that is the user's value and no count.
    unit: Literal["item", "batch", "task", "byte", "part", "second"] = "item"
    kind: Literal[
        "loop",
        "flat",  # The loops inside it say nothing about its steps.
        "pool",  # Other threads or processes take its steps.
        "wait",  # The same, but it has no count.
        "wait for item",  # The same, on the item of the loop around it.
        "task",  # a worker's own loop
    ] = "loop"
    is_even: bool = False  # Its steps are likely to cost the same.
    must_move: bool = False  # Only if it is seen to move is it known to count the work.
    early: int = 0  # the line of a condition that may end it early
    # The rest is about the step of the level around it, or about the job.
    before: bool = False  # Other work comes first.
    after: Frame | None = None  # Other work follows there.
    is_repeated: bool = False  # A part of a step follows once more.
    is_occasional: bool = False  # Not every step may run it.


@dataclass(frozen=True, slots=True)
class Count:
    """How far a level has come."""

    level: Level
    done: int | None = None
    left: int | None = None  # with the step at hand
    first: int = 0  # It was resumed with so many done.
    began: float | None = None  # by the job's own record
    moved_at: float | None = None  # the same


@dataclass(frozen=True, slots=True)
class Mark:
    time: float
    counts: tuple[Count, ...]  # outermost first


@dataclass(frozen=True, slots=True)
class Awaited:
    """The object that a thread waits on."""

    kind: AwaitedKind
    name: str = ""  # of the lock's variable, the module, the queue's method or the event's class
    strands: tuple[int, ...] = ()  # those that hold it, or should serve it
    sure: bool = True  # False if those only refer to it
    users: tuple[int, ...] = ()  # those that refer to a lock, but are not seen to have taken it


@dataclass(frozen=True, slots=True)
class Sighting:
    time: float  # that of the process's sample
    frames: Frames
    resumed: int = 0  # how often a task was seen to have run


@dataclass(frozen=True, slots=True)
class Strand:
    """A Python thread, an asyncio task, or a process whose stacks cannot be read."""

    id: int  # threading.get_ident(), or a task's address
    name: str = "MainThread"
    thread: int | None = None  # the system's id
    host: int | None = None  # the thread that runs a task's event loop
    since: float = 0.0
    sightings: tuple[Sighting, ...] = ()
    loops: tuple[Loop, ...] = ()  # outermost first
    tallies: tuple[Tally, ...] = ()
    tracks: tuple[Track, ...] = ()
    has_source: bool = True  # If not, it may be in a loop that is not known.
    wait: Wait | None = None  # its usual one
    awaited: Awaited | None = None
    polled_path: str = ""  # a file that it waits for
    semaphores: tuple[int, ...] = ()  # the inodes of the locks between processes that it holds
    made_at: Frame | None = None  # Only `unstuck run` records that.
    has_callback: bool = False  # Its event loop has a timer that calls the user's code or wakes it.
    is_on_own_future: bool = False  # A task's future is seen to be no executor's.
    was_cancelled: bool = False  # It is a task that has gone on after a `cancel()`.
    marks: tuple[Mark, ...] = ()  # since it was first read, the older ones thinned out


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """What a worker publishes in its slot."""

    job: str  # "DataLoader", "map", "Pool" or "ProcessPoolExecutor"
    owner: int  # the pid of the process that the worker serves
    phase: str  # "starting", "idle", "working", "collating" or "sending"
    item: int | None  # the index or task number at hand
    items_done: int  # by this worker
    job_done: int  # batches, items or tasks of the whole job
    job_total: int | None


@dataclass(frozen=True, slots=True)
class DeadThread:
    """A thread that ended with an exception, which only `unstuck run` records, or such a task."""

    name: str  # empty for a task
    error: str
    where: Frame | None = None


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent: int = 0
    command: str = "?"
    in_job: bool = True  # False for one that the job only waits for
    obstacle: Obstacle | None = None  # why it has no stacks
    samples: tuple[ProcessSample, ...] = ()
    strands: tuple[Strand, ...] = ()  # the main thread first
    files: tuple[Tally, ...] = ()
    statuses: tuple[tuple[float, WorkerStatus], ...] = ()
    dead_threads: tuple[DeadThread, ...] = ()
    test: str = ""  # the node id of the test that pytest is running in it
    started: float | None = None
    memory: int = 0  # resident bytes


@dataclass(frozen=True, slots=True)
class Exit:
    """A child that ended while we watched, or before and was never reaped."""

    pid: int
    parent: int
    time: float
    unreaped: bool
    code: int | None = None  # negative for a signal
    command: str = "?"
    is_own: bool = False  # It was seen to be a fork or a child of multiprocessing, and so no tool.


Certainty = Literal[
    "sure",  # The thread is inside the call.
    "likely",  # It stands in a wait or a GPU's synchronisation, and the call has not ended.
    "possible",  # It may as well stand for another reason.
]


@dataclass(frozen=True, slots=True)
class Call:
    """A call that waits for other ranks. From `group` to `timeout`, it needs the rank's helper."""

    operation: str
    where: Frame | None = None
    inside: str = ""  # what made the call, if the user's line does not show it
    peer: int | None = None  # of a send or a receive
    group: str = ""
    members: Sequence[Sequence[int]] = ()  # (start, stop, step) of each run; empty for all ranks
    number: int | None = None  # within the group
    recorded_as: str = ""
    shapes: str = ""
    waited: float | None = None
    timeout: float | None = None
    certainty: Certainty = "sure"  # that it holds the rank up
    on_gpu: bool = False  # It may be queued behind a long computation there.

    @property
    def time_left(self) -> float | None:
        return None if self.timeout is None else max(0.0, self.timeout - (self.waited or 0))


@dataclass(frozen=True, slots=True)
class Batches:
    """How far a rank has come in one of its loaders."""

    epochs: int  # that have ended
    length: int | None  # of the last of those
    taken: int  # in the epoch that is under way
    planned: int | None = None  # for that epoch, if its sampler can tell
    is_latest: bool = True  # No other loader has been asked for a batch since.


RankState = Literal["running", "stopped", "left", "finished", "dead"]


@dataclass(frozen=True, slots=True)
class Rank:
    """One rank of a distributed job. It travels to other machines, with the verdict on it."""

    number: int
    size: int  # of the whole job
    pid: int = 0
    host: str = ""
    state: RankState = "running"  # "left" is alive, but past destroy_process_group
    call: Call | None = None
    where: Frame | None = None
    source: str = ""  # the line at `where`
    queued: Sequence[Call] = ()  # other unfinished work that may hold it up, as `call` does
    counts: Mapping[str, int] | None = None  # collectives entered in each group, at most
    recent: Sequence[Call] = ()  # the last few of those
    unrecorded: str = ""  # why torch's recorder could not be read
    loaders: Sequence[Batches] = ()
    error: str = ""  # the class of the exception that it is handling
    raised_at: Frame | None = None
    verdict: str = "unknown"  # on the culprit at the end of its own chain of waits
    seconds_left: Sequence[float] | None = None  # the least and the most that its loop needs
    account: Sequence[str] = ()  # that chain in words
    advice: str = ""


@dataclass(frozen=True, slots=True)
class Snapshot:
    processes: tuple[Process, ...]  # the one asked about first, parents before their children
    time: float = 0.0
    seconds: float = 0.0  # The verdict is about so many of the last seconds.
    exits: tuple[Exit, ...] = ()
    ranks: tuple[Rank, ...] = ()
    lines: Mapping[str, str] = field(default_factory=dict)  # source lines, by "file:line"
    oom_kills: int = 0
    platform: str = "linux"
    python: str = "python"  # the interpreter that looked
