"""Writes dumps/VERSION.json from a real gloo job: `python tests/ranks/record_dumps.py`.

Rank 0 makes a few collectives and transfers with rank 1, and then posts an irecv and an all_reduce
that rank 1 never answers. It needs no unstuck, so it runs beside any torch.
"""

import json
import os
import pickle
import signal
import tempfile
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="2000")

import torch
import torch.distributed as dist

with tempfile.TemporaryDirectory() as folder:
    rank = 0 if (child := os.fork()) else 1
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    data, other = torch.ones(2, 3), 1 - rank
    dist.all_reduce(data)
    (dist.send if rank else dist.recv)(data, other)
    batch = [dist.P2POp(dist.isend, data, other), dist.P2POp(dist.irecv, data.clone(), other)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    dist.barrier()
    if rank:
        signal.pause()
    unfinished = dist.irecv(data.clone(), 1), dist.all_reduce(data, async_op=True)
    dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
text = json.dumps(dump).replace(str(Path(torch.__file__).parents[1]), "/site-packages")
path = Path(__file__).with_name("dumps") / f"{'.'.join(torch.__version__.split('.')[:2])}.json"
path.write_text(text.replace(__file__, "/project/record_dumps.py") + "\n")
os.kill(child, signal.SIGKILL)
os._exit(0)
