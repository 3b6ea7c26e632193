"""2 workers work, and 4 do not. This program does not import unstuck.

    python broken_pipe.py --room 4  works: there is room for 4 workers
    python broken_pipe.py           hangs or raises BrokenPipeError: there is room for 2
    unstuck run broken_pipe.py      does the same, but gives the real cause and names the option
    unstuck run --max-workers auto broken_pipe.py
                                    gives the result of the first line, from fewer processes

On Windows, each worker loads torch's DLLs anew, until the page file is used up. THAT LIMIT IS
SIMULATED here: a worker's import needs one of `--room` file locks, or raises as Windows would.
"""

import argparse
import hashlib
import os
import random
import sys
import tempfile
from pathlib import Path


def take_room(folder):
    """The descriptor stays open, so the room is free again when this process ends."""
    for place in Path(folder).iterdir():
        descriptor = os.open(place, os.O_RDWR)
        try:
            if sys.platform == "win32":
                import msvcrt

                return msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            return os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError:
            os.close(descriptor)
    raise OSError("[WinError 1455] The paging file is too small for this operation to complete")


if "ROOM_FOLDER" in os.environ:
    take_room(os.environ["ROOM_FOLDER"])

import torch  # noqa: E402


class Images(torch.utils.data.Dataset):
    """Larger than a pipe's buffer, so the parent is still writing it when a worker dies."""

    def __init__(self):
        self.images = [random.Random(number).randbytes(32 * 32 * 3) for number in range(256)]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = torch.tensor(list(self.images[index])).view(3, 32, 32)
        return image.roll(random.randrange(32), 2) + torch.randint(8, image.shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--room", type=int, default=2, help="workers that fit (default 2)")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        Images(), batch_size=8, shuffle=True, num_workers=4, multiprocessing_context="spawn"
    )
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for number in range(arguments.room):
            Path(folder, str(number)).touch()
        os.environ["ROOM_FOLDER"] = folder
        for _ in range(arguments.epochs):
            for batch in loader:
                digest.update(batch.numpy().tobytes())
    print("result", digest.hexdigest()[:16])


if __name__ == "__main__":
    main()
