"""Jobs on stock's loader and pools, to be run under `python` and under `unstuck run`.

python watched.py JOB
"""

import concurrent.futures
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
import time

import psutil


def grid_search():
    from sklearn import datasets, model_selection, svm

    grid = {"C": [0.1, 1, 10, 100], "gamma": [1e-4, 3e-4, 1e-3, 3e-3]}
    search = model_selection.GridSearchCV(svm.SVC(), grid, n_jobs=2)
    digits = datasets.load_digits(return_X_y=True)
    return lambda: search.fit(*digits), lambda done: done.cv_results_["mean_test_score"].tolist()


def tokenize():
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    import corpus
    import datasets

    encode, folder = corpus.encoder(), tempfile.TemporaryDirectory()
    table = datasets.Dataset.from_dict({"text": corpus.paragraphs()})

    def run():
        cache = os.path.join(folder.name, "tokens.arrow")
        return table.map(
            lambda row: {"ids": encode(row["text"])}, num_proc=2, cache_file_name=cache
        )

    return run, lambda done: [done._fingerprint, done.data["ids"].to_pylist()]


def small_tasks():
    from joblib import Parallel, delayed

    return lambda: Parallel(2, batch_size=1)(delayed(abs)(n) for n in range(10_000)), sum


def loader(name, epochs):
    import torch
    import workloads

    torch.manual_seed(0)
    batches = torch.utils.data.DataLoader(getattr(workloads, name)(), 32, True, num_workers=2)
    return lambda: [float(batch[0].sum()) for _ in range(epochs) for batch in batches], sum


def encode_all():
    import corpus

    global encode
    encode, texts = corpus.encoder(), corpus.paragraphs() * 3

    def run():
        with multiprocessing.Pool(2) as pool:
            return pool.map(count_tokens, texts)

    return run, sum


def count_tokens(text):
    return len(encode(text))


def double(number):
    return 2 * number


def tiny_submits():
    def run():
        with concurrent.futures.ProcessPoolExecutor(2) as pool:
            return [future.result() for future in [pool.submit(double, n) for n in range(50_000)]]

    return run, sum


def tiny_items(count, chunksize):
    def run():
        with multiprocessing.Pool(2) as pool:
            return pool.map(double, range(count), chunksize)

    return run, sum


JOBS = {
    "DataLoader, JPEGs": lambda: loader("Jpegs", 4),
    "DataLoader, Fashion-MNIST": lambda: loader("Fashion", 2),
    "Pool.map, SentencePiece": encode_all,
    "GridSearchCV": grid_search,
    "datasets.map": tokenize,
    "executor, tiny tasks": tiny_submits,
    "Pool, tiny tasks": lambda: tiny_items(150_000, 1),
    "joblib, tiny tasks": small_tasks,
    "Pool.map, tiny items in large chunks": lambda: tiny_items(10_000_000, None),
}


def family():
    """Loky's workers are still alive at the end, and so are missing from the children's times."""
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


if __name__ == "__main__":
    run, summarise = JOBS[sys.argv[1]]()
    cpu, started = cpu_seconds(family()), time.perf_counter()
    outcome = run()
    figures = {"wall": time.perf_counter() - started, "cpu": cpu_seconds(family()) - cpu}
    # The watchdog's whole life counts, its start included.
    address = os.environ.get("_UNSTUCK_WATCHDOG", "").split()
    watchdog = [psutil.Process(int(pid)) for pid in address[:1]]
    figures["watchdog_cpu"] = cpu_seconds(watchdog)
    figures["memory"] = sum(process.memory_full_info().uss for process in family())
    figures["watchdog"] = sum(process.memory_info().rss for process in watchdog)
    digest = hashlib.sha256(repr(summarise(outcome)).encode()).hexdigest()[:16]
    print(json.dumps({**figures, "digest": digest}))
