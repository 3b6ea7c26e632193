"""The SentencePiece job of examples/tokenize_corpus.py, for benchmarks."""

import functools
import sys
import tempfile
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
        tokenize_corpus.train(paragraphs(), model)
    return functools.partial(tokenize_corpus.encode, str(model))
