"""With 4 sampling workers, the first batch does not come. This program does not import unstuck.

    python first_batch.py                every epoch waits for 4 interpreters to import torch
    unstuck run first_batch.py           says so, once that has cost 30 s, and names --engine
    unstuck run --engine first_batch.py  the same weights, and only the first epoch waits
    python first_batch.py --lock         hangs, without a word
    unstuck run first_batch.py --lock    names the deadlock and its line, and advises spawn
    python first_batch.py --lock spawn   works

As in SpERT, the trainer runs in a spawned process, which makes its workers spawn too.
"""

import argparse
import hashlib
import multiprocessing
import random
import threading
import time
import zlib
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, Dataset

WORDS, LENGTH, SPANS = 2000, 24, 10
vocabulary_lock = threading.Lock()


class Spans(Dataset):
    """Random spans of a sentence from Python's help, labelled by whether they begin in quotes."""

    def __init__(self):
        words = " ".join(topics.values()).split()
        self.sentences = [words[start : start + LENGTH] for start in range(0, 500 * LENGTH, LENGTH)]

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        words = self.sentences[index]
        with vocabulary_lock:
            ids = [zlib.crc32(word.encode()) % WORDS for word in words]
        starts = random.sample(range(LENGTH - 2), SPANS)
        labels = [int(words[start].startswith('"')) for start in starts]
        return torch.tensor([ids[start : start + 3] for start in starts]), torch.tensor(labels)


def save_vocabulary(begun):
    with vocabulary_lock:
        begun.set()
        time.sleep(10)


def train(epochs, lock):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    dataset, model = Spans(), torch.nn.EmbeddingBag(WORDS, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    if lock:  # a fork copies the held lock, but not the thread that would release it
        multiprocessing.set_start_method(lock, force=True)
        begun = threading.Event()
        threading.Thread(target=save_vocabulary, args=(begun,), name="vocabulary saver").start()
        begun.wait()
    for epoch in range(epochs):
        started, waited = time.perf_counter(), None
        for spans, labels in DataLoader(dataset, batch_size=4, shuffle=True, num_workers=4):
            waited = waited or time.perf_counter() - started
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(spans.flatten(0, 1)), labels.flatten())
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: first batch after {waited:.2f} s", flush=True)
    print("result", hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest()[:16])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument(
        "--lock",
        nargs="?",
        const="fork",
        choices=["fork", "spawn"],
        help="start workers so, while a thread holds a lock",
    )
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    trainer = spawn.Process(target=train, args=(arguments.epochs, arguments.lock))
    trainer.start()
    trainer.join()
    raise SystemExit(trainer.exitcode)
