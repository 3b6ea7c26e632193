"""Train on 2 ranks, under plain torchrun and under `unstuck run torchrun`, and compare the weights.

The data are the handwritten digits that ship with scikit-learn (E. Alpaydin and C. Kaynak).
For ranks that hang, see jobs/uneven_ranks.py.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
# The ranks meet through a file, since torch's TCP store would listen on every address.
MEETING = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=meeting"]
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "OMP_NUM_THREADS": "1",
}


def train(epochs):
    """One rank. It is ordinary torch code, and does not import unstuck."""
    import torch
    from sklearn.datasets import load_digits
    from torch import distributed, nn
    from torch.utils import data

    rank = int(os.environ["RANK"])
    distributed.init_process_group(
        "gloo", Path("store").resolve().as_uri(), rank=rank, world_size=2
    )
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    dataset = data.TensorDataset(images[:1500], labels[:1500])
    sampler = data.DistributedSampler(dataset)
    loader = data.DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=1)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        distributed.barrier()
    if rank == 0:
        accuracy = (network.eval()(images[1500:]).argmax(1) == labels[1500:]).float().mean()
        print(f"  accuracy {accuracy:.1%}")
        Path("weights").write_bytes(
            b"".join(p.detach().numpy().tobytes() for p in network.parameters())
        )
    distributed.destroy_process_group()


def launch(title, *prefix):
    print(f"{title}:", flush=True)
    command = [
        sys.executable,
        *prefix,
        *TORCHRUN,
        *MEETING,
        Path(__file__).resolve(),
        *sys.argv[1:],
    ]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **LOOPBACK}
        if code := subprocess.call([*command, "--as-rank"], cwd=folder, env=environment):
            raise SystemExit(code)
        return Path(folder, "weights").read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        train(options.epochs)
    elif launch("torchrun") == launch("unstuck run torchrun", "-m", "unstuck", "run"):
        print("The weights are equal, bit for bit.")
    else:
        raise SystemExit("the weights differ")


if __name__ == "__main__":
    main()
