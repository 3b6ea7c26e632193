"""The loaders' workloads."""

import gzip
import io
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image


class Fashion:
    """Fashion-MNIST (Zalando Research) in memory, as floats."""

    def __init__(self):
        folder = Path("/usr/share/datasets/fashion-mnist")
        if not folder.is_dir():
            raise SystemExit("the images are missing: apt-get install dataset-fashion-mnist")
        pixels = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())
        images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28)
        self.images = torch.from_numpy(images.astype(np.float32) / 255)
        self.labels = list(labels[8:])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


class NineTensors:
    """The shape of a span-sampling dataset."""

    def __init__(self, length=2000, shortest=20, step=10):
        self.length = length
        self.sample = {f"field{n}": torch.arange(shortest + step * n) for n in range(9)}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {name: tensor + index for name, tensor in self.sample.items()}


class Frames:
    def __init__(self, length=5120):
        self.length = length
        self.frames = torch.rand(64, 3, 224, 224)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.frames[index % 64], index


class Jpegs:
    """Decodes scikit-learn's two sample photographs (danielbuechele and vultilion, CC BY 2.0)."""

    size = 384, 256

    def __init__(self, length=2560):
        from sklearn.datasets import load_sample_images

        self.length, self.files = length, []
        for photo in load_sample_images().images:
            file = io.BytesIO()
            Image.fromarray(photo).resize(self.size).save(file, "JPEG", quality=85)
            self.files.append(file.getvalue())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index % 2]))
        left, top = random.randrange(160), random.randrange(32)
        image = image.crop((left, top, left + 224, top + 224))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = np.array(image).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        return torch.from_numpy(pixels), index


class ResizedJpegs(Jpegs):
    """The usual transform of ImageNet. Its label is which photograph it is."""

    size = 448, 336

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index % 2]))
        side = random.randrange(224, 336)
        left, top = random.randrange(448 - side), random.randrange(336 - side)
        image = image.crop((left, top, left + side, top + side))
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255, index % 2


class Paragraphs:
    """Half of the handbook. A paragraph's label is its part of the book, so mostly its language."""

    VOCABULARY = 8000

    def __init__(self):
        import corpus

        self.paragraphs, self.encode = corpus.paragraphs()[::2], corpus.encoder()

    def __len__(self):
        return len(self.paragraphs)

    def __getitem__(self, index):
        return torch.tensor(self.encode(self.paragraphs[index])[:128] or [0]), 32 * index // len(
            self
        )


def padded(samples):
    tokens, labels = zip(*samples, strict=True)
    return torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Reads:
    """Waits as a remote read does; `slow_share` of the reads take 150 ms."""

    def __init__(self, length, seconds, slow_share=0.0):
        self.seconds = [seconds] * length
        for index in random.Random(0).sample(range(length), round(length * slow_share)):
            self.seconds[index] = 0.15

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, index):
        time.sleep(self.seconds[index])
        return torch.full((64,), index), index
