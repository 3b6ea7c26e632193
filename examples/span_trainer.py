"""Entity spans with a BERT tokenizer, in a trainer that itself runs in a spawned process.

That is how SpERT trains. A spawned child's default start method is spawn too, so torch's loader
starts each of its workers afresh, every epoch, and the first batch seems never to come.
The text is Python's own help, and the vocabulary is learned from it, so nothing is downloaded.
"""

import argparse
import hashlib
import multiprocessing
import random
import re
import time
import warnings
from pydoc_data.topics import topics

import torch
from tokenizers import BertWordPieceTokenizer
from torch import nn

import unstuck

LONGEST_SPAN = 4
NEGATIVES = 20


class Spans(torch.utils.data.Dataset):
    """A sentence's entities (here, the names in quotes) and randomly drawn spans that are none."""

    def __init__(self, sentences, tokenizer):
        self.sentences, self.tokenizer = sentences, tokenizer

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        sentence = self.sentences[index]
        encoding = self.tokenizer.encode(sentence)
        entities = {
            (encoding.char_to_token(name.start(1)), encoding.char_to_token(name.end(1) - 1) + 1)
            for name in re.finditer(r'"(\w+)"', sentence)
        }
        length = len(encoding.ids)
        spans = [(s, s + n) for n in range(1, LONGEST_SPAN + 1) for s in range(length - n + 1)]
        others = [span for span in spans if span not in entities]
        chosen = sorted(entities) + random.sample(others, min(NEGATIVES, len(others)))
        masks = torch.zeros(len(chosen), length)
        for row, (start, end) in enumerate(chosen):
            masks[row, start:end] = 1 / (end - start)
        labels = torch.tensor([span in entities for span in chosen], dtype=torch.long)
        return {"ids": torch.tensor(encoding.ids), "masks": masks, "labels": labels}


def pad(samples):
    batch = {}
    for key, fill in (("ids", 0), ("masks", 0), ("labels", -100)):
        shape = [
            max(sizes) for sizes in zip(*(sample[key].shape for sample in samples), strict=True)
        ]
        batch[key] = samples[0][key].new_full((len(samples), *shape), fill)
        for row, sample in zip(batch[key], samples, strict=True):
            row[tuple(map(slice, sample[key].shape))] = sample[key]
    return batch


def train(loader_class, dataset, epochs):
    torch.manual_seed(0)
    embedding, classifier = nn.Embedding(dataset.tokenizer.get_vocab_size(), 32), nn.Linear(32, 2)
    optimizer = torch.optim.Adam([*embedding.parameters(), *classifier.parameters()], lr=0.01)
    for epoch in range(epochs):
        started, first = time.perf_counter(), None
        for batch in loader_class(
            dataset, batch_size=8, shuffle=True, num_workers=4, collate_fn=pad
        ):
            first = first or time.perf_counter() - started
            scores = classifier(batch["masks"] @ embedding(batch["ids"]))
            loss = nn.functional.cross_entropy(scores.flatten(0, 1), batch["labels"].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"  epoch {epoch}: first batch after {first:.2f} s, loss {loss:.3f}", flush=True)
    return hashlib.sha256(embedding.weight.detach().numpy().tobytes()).hexdigest()


def trainer(epochs):
    warnings.filterwarnings("ignore", "This DataLoader will create")  # torch's, below 4 cores
    torch.set_num_threads(1)
    sentences = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
    sentences = [sentence for sentence in sentences if 40 < len(sentence) < 200][:1000]
    tokenizer = BertWordPieceTokenizer(lowercase=False)
    tokenizer.train_from_iterator(sentences, vocab_size=2000, show_progress=False)
    dataset = Spans(sentences, BertWordPieceTokenizer(tokenizer.get_vocab(), lowercase=False))

    print("torch's DataLoader:", flush=True)
    expected = train(torch.utils.data.DataLoader, dataset, epochs)
    print("unstuck.DataLoader:", flush=True)
    if train(unstuck.DataLoader, dataset, epochs) != expected:
        raise SystemExit("the weights differ")
    print("The weights are equal, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    process = multiprocessing.get_context("spawn").Process(
        target=trainer, args=(parser.parse_args().epochs,)
    )
    process.start()
    process.join()
    raise SystemExit(process.exitcode)
