"""The SentencePiece job of examples/tokenize_corpus.py, for benchmarks."""

import functools
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import tokenize_corpus


@functools.cache
def paragraphs():
    found = tokenize_corpus.read_paragraphs(tokenize_corpus.HANDBOOK)
    if not found:
        raise SystemExit("the corpus is missing: apt-get install debian-handbook")
    return found


def encoder():
    model = Path(tempfile.gettempdir()) / "unstuck-benchmark.model"
    if not model.exists():
        # Training starts OpenMP's threads, and torch would then hang in each fork of this process.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(tokenize_corpus.train, paragraphs(), model).result()
    return functools.partial(tokenize_corpus.encode, str(model))
