"""Has a release write the files that every later one must open.

    mkdir -p /project/site-packages && cp -r tests/released /project
    git archive RELEASE:src | tar -x -C /project/site-packages
    PYTHONPATH=/project/site-packages:/project \\
        python - tests/released/RELEASE < tests/released/write.py

A resume file records the path and the digest of each source file that was loaded. So the subjects
are copied to a neutral path, and this script, which may change, is read from stdin.
"""

import ctypes
import itertools
import os
import pickle
import sys
from pathlib import Path

import torch
from released import doubted, subjects

import unstuck


def write_states(folder):
    for module in (subjects, doubted):
        for name, (*_, count) in module.LOADERS.items():
            write_state(module.loader(name), count, folder / f"{name}.pt")


def write_state(loader, count, path):
    batches = subjects.batches(loader)
    for _ in itertools.islice(batches, count):
        pass
    torch.save(loader.state_dict(), path)


def write_resume_file(folder):
    os.environ["RUN"] = "released"
    list(unstuck.map(subjects.describe, subjects.ITEMS, resume=folder / "map.db", resume_key="k"))
    list(unstuck.map(subjects.look_up, range(2), resume=folder / "map-shared-list.db"))


def write_loaders(folder):
    rows = unstuck.SharedList([1.5, 2.5, "no number", 4.5])
    for kind in (unstuck.DataLoader, unstuck.StatefulDataLoader):
        loader = kind(rows, None, num_workers="auto", collate_fn=float, retries=1, quiet=True)
        next(iter(loader))
        (folder / f"{kind.__name__}.pickle").write_bytes(pickle.dumps(loader))
    skipping = unstuck.DataLoader({0: 0, 2: 2}, 2, on_error="skip", quiet=True)
    list(skipping)
    values = skipping, skipping.skipped, skipping.stats(), unstuck.check(skipping)
    (folder / "values.pickle").write_bytes(pickle.dumps(values))


def write_errors(folder):
    errors = {name: getattr(unstuck, name)("text") for name in unstuck.__all__ if "Error" in name}
    with unstuck.ProcessPoolExecutor(1, task_timeout=1, quiet=True) as pool:
        errors["died"] = pool.submit(ctypes.string_at, 0).exception()
        errors["died"].where = pool.submit(exec, "import os; os._exit(3)").exception().where
        errors["timeout"] = pool.submit(exec, "while True: pass").exception()
        errors["unreadable"] = pool.submit(eval, UNREADABLE).exception()
    with unstuck.Pool(1, int, ["x"]) as pool:
        errors["initializer"] = caught(pool.apply, int)
    with unstuck.Pool(1) as pool:
        errors["unsendable"] = caught(pool.apply, eval, ["__import__('threading').Lock()"])
        unfinished = pool.apply_async(exec, ["while True: pass"])
    errors["terminated"] = caught(unfinished.get)
    (folder / "errors.pickle").write_bytes(pickle.dumps(errors))


UNREADABLE = "type('Unreadable', (), {'__reduce__': lambda _: (int, ('x',))})()"


def caught(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for write in (write_states, write_resume_file, write_loaders, write_errors):
        write(folder)
