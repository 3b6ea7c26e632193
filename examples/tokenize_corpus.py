"""Train SentencePiece on a multilingual corpus, and encode it with progress and resume.

The corpus is the Debian Administrator's Handbook (Raphaël Hertzog, Roland Mas and its translators)
in 26 languages, Persian among them: `apt-get install debian-handbook`. Any folder of .html or .txt
files in UTF-8 will do. Press Ctrl-C while it encodes, and run it again: it goes on from there.
"""

import argparse
import functools
import hashlib
import html
import re
import time
from pathlib import Path

import sentencepiece

import unstuck

HANDBOOK = Path("/usr/share/doc/debian-handbook/html")
BLOCK_TAG = re.compile(r"</?(?:div|p|li|h\d|pre|title|dt|dd|tr)\b[^>]*>")
TAG = re.compile(r"<[^>]*>")
GAP = re.compile(r"<br\b[^>]*>|<(script|style)\b.*?</\1>", re.DOTALL)


def read_text(path):
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 ({error}): save it as UTF-8") from None


def read_paragraphs(folder):
    paragraphs = []
    for path in sorted(Path(folder).rglob("*")):
        if path.suffix.lower() == ".html":
            blocks = BLOCK_TAG.split(GAP.sub(" ", read_text(path)))
            blocks = [html.unescape(TAG.sub("", block)) for block in blocks]
        elif path.suffix.lower() == ".txt":
            blocks = read_text(path).splitlines()
        else:
            continue
        paragraphs += filter(None, (" ".join(block.split()) for block in blocks))
    return paragraphs


def train(paragraphs, model):
    partial = model.with_suffix(".partial")  # so that an interrupted run leaves no half a model
    with partial.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(paragraphs[:: max(1, len(paragraphs) // 15_000)]),
            model_writer=file,
            vocab_size=8000,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    partial.replace(model)


@functools.cache
def processor(model):
    """Loaded once in each worker."""
    return sentencepiece.SentencePieceProcessor(model_file=model)


def encode(model, paragraph):
    return processor(model).encode(paragraph)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=HANDBOOK)
    parser.add_argument("--out", type=Path, default=Path("tokenized"))
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    paragraphs = read_paragraphs(arguments.corpus)
    if not paragraphs:
        parser.error(f"no text in {arguments.corpus}: install debian-handbook, or pass --corpus")
    print(
        f"{len(paragraphs):,} paragraphs, {sum(len(p.encode()) for p in paragraphs) / 1e6:.1f} MB"
    )

    arguments.out.mkdir(parents=True, exist_ok=True)
    model = arguments.out / "sentencepiece.model"
    if not model.exists():
        print("training SentencePiece", flush=True)
        train(paragraphs, model)

    started = time.perf_counter()
    ids = list(
        unstuck.map(
            functools.partial(encode, str(model)),
            paragraphs,
            workers=arguments.workers,
            resume=arguments.out / "ids.db",
            # SentencePiece opens the model in native code, where map cannot see it.
            resume_key=hashlib.sha256(model.read_bytes()).hexdigest(),
        )
    )
    print(f"{sum(map(len, ids)):,} tokens in {time.perf_counter() - started:.1f} s")

    if ids != [encode(str(model), paragraph) for paragraph in paragraphs]:
        raise SystemExit("the ids differ from a serial run's")
    print("the ids equal a serial run's")


if __name__ == "__main__":
    main()
