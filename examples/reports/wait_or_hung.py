"""Full CPU and no output: should I wait? This program does not import unstuck.

    python wait_or_hung.py                        says nothing until it ends
    unstuck run --notice-after 1 wait_or_hung.py  says where each worker is, and what is left
    unstuck run --max-workers 1 wait_or_hung.py   uses one process, as `defaults.cpus` did not

As in fastai 1, SentencePiece gets one giant chunk of the texts for each core.
"""

import argparse
import hashlib
import io
import itertools
import os
import types
import zlib
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import sentencepiece

defaults = types.SimpleNamespace(cpus=max(2, os.cpu_count() or 1))


class Tokenizer:
    def __init__(self, texts):
        self.cpus = defaults.cpus  # copied now, so a later change to the default is not seen
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, vocab_size=1000, minloglevel=2
        )
        self.model = model.getvalue()

    def encode_chunk(self, texts):
        processor = sentencepiece.SentencePieceProcessor(model_proto=self.model)
        checksums = []
        for text in texts:
            checksums.append(zlib.crc32(repr(processor.encode(text)).encode()))
        return os.getpid(), checksums

    def encode_all(self, texts):
        size = -(-len(texts) // self.cpus)
        chunks = [texts[start : start + size] for start in range(0, len(texts), size)]
        with ProcessPoolExecutor(self.cpus) as executor:
            return list(executor.map(self.encode_chunk, chunks))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--texts", type=int, default=600_000)
    count = parser.parse_args().texts
    paragraphs = [" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n")]
    tokenizer = Tokenizer(paragraphs)
    defaults.cpus = 1
    numbered = zip(range(count), itertools.cycle(paragraphs))
    pids, chunks = zip(*tokenizer.encode_all([f"{n} {text}" for n, text in numbered]), strict=True)
    print("processes", len(set(pids)))
    print("result", hashlib.sha256(repr([*itertools.chain(*chunks)]).encode()).hexdigest()[:16])


if __name__ == "__main__":
    main()
