"""Jobs on the pools of other packages, to be run under `python` and under `unstuck run`.

python watched.py JOB
"""

import hashlib
import json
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


JOBS = {"GridSearchCV": grid_search, "datasets.map": tokenize, "joblib, tiny tasks": small_tasks}


def cpu_seconds():
    """Loky's workers are still alive, and so are missing from the children's times."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(member.cpu_times()[:4]) for member in family)


if __name__ == "__main__":
    run, summarise = JOBS[sys.argv[1]]()
    cpu, started = cpu_seconds(), time.perf_counter()
    outcome = run()
    figures = {"wall": time.perf_counter() - started, "cpu": cpu_seconds() - cpu}
    digest = hashlib.sha256(repr(summarise(outcome)).encode()).hexdigest()[:16]
    print(json.dumps({**figures, "digest": digest}))
