"""Python frames and stacks as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Stack:
    """What one Python thread is running."""

    frames: tuple[Frame, ...]  # innermost first
    name: str = "MainThread"
    ident: int = 0  # threading.get_ident()
    thread: int | None = None  # the operating system's id
    main: bool = True

    def runs(self, file: str, *functions: str) -> bool:
        """Whether any frame's path ends in `file`, and its function is among any `functions`."""
        return any(
            _standard_path(frame.file).endswith("/" + file)
            and (not functions or frame.function in functions)
            for frame in self.frames
        )

    def is_sampler(self) -> bool:
        """The thread that --stats adds is no part of the job."""
        return self.runs("unstuck/_worker/sampler.py", "_run")

    def is_within(self, *files: str) -> bool:
        """Whether every frame is in one of these files."""
        return all(any(Stack((frame,)).runs(file) for file in files) for frame in self.frames)

    def is_at(self, file: str, *functions: str) -> bool:
        """Like runs(), but for the innermost frame only."""
        return Stack(self.frames[:1]).runs(file, *functions)


def _standard_path(file: str) -> str:
    # The multiprocess package is a copy of multiprocessing, with the same files and functions.
    return file.replace("\\", "/").replace("/multiprocess/", "/multiprocessing/")
