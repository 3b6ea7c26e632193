"""A real Dask scheduler and worker processes, on 127.0.0.1 alone and with no HTTP ports."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import dask
import distributed
import psutil

HOST = "127.0.0.1"
_SCHEDULER_FILE = "scheduler.json"
_CONFIG = {
    # A worker that is killed comes back without importing Dask again.
    "distributed.worker.multiprocessing-method": "spawn" if os.name == "nt" else "forkserver",
    "distributed.admin.tick.limit": "1h",
}


def refuse_other_hosts(event, arguments):
    is_use = event in ("socket.bind", "socket.connect", "socket.sendto")
    if is_use and isinstance(arguments[1], tuple) and arguments[1][0] != HOST:
        raise RuntimeError(f"{event} to {arguments[1]}, which is not {HOST}")


class _Private:
    def __init__(self, *arguments, **options):
        sys.addaudithook(refuse_other_hosts)
        super().__init__(*arguments, host=HOST, protocol="tcp", dashboard=False, **options)

    def start_http_server(self, *_, **__):
        """Dask has no option that turns it off."""


class Scheduler(_Private, distributed.Scheduler):
    pass


class Worker(_Private, distributed.Worker):
    def __init__(self, *arguments, host=None, protocol=None, dashboard=None, **options):
        super().__init__(*arguments, **options)


def _kill(members):
    """The resource tracker ends by itself, once it has removed the nannies' semaphores."""
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(member.cmdline()):
                member.kill()


class Cluster:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._processes = []
        self.scheduler = self._start("scheduler")
        self.address = self.scheduler.stdout.readline().strip()
        self.scheduler_file = Path(self._folder.name, _SCHEDULER_FILE)
        self.client = distributed.Client(self.address, timeout=120, set_as_default=False)

    def _start(self, *arguments):
        paths = [str(Path(__file__).parent), *filter(None, sys.path)]
        process = subprocess.Popen(
            [sys.executable, "-c", "import loopback_cluster as c; c.main()", *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONWARNINGS": "ignore"},
            cwd=self._folder.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._processes.append(process)
        return process

    def add_workers(self, count, threads=1, nanny=True):
        """With nannies, any number. Without, one."""
        process = self._start("nannies" if nanny else "worker", self.address, count, threads)
        assert process.stdout.readline(), "the workers did not start"
        return process

    def members(self):
        living = [psutil.Process(p.pid) for p in self._processes if p.poll() is None]
        return living + [child for process in living for child in process.children(recursive=True)]

    def close(self):
        self.client.close()
        _kill(self.members())
        for process in self._processes:
            process.communicate()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


async def _serve(role, address=None, count=1, threads=1):
    options = {"nthreads": int(threads), "memory_limit": 0, "local_directory": os.getcwd()}
    if role == "scheduler":
        servers = [Scheduler(port=0, scheduler_file=_SCHEDULER_FILE)]
    elif role == "worker":
        servers = [Worker(address, **options)]
    else:
        options |= {"host": HOST, "worker_class": Worker, "silence_logs": logging.ERROR}
        servers = [distributed.Nanny(address, **options) for _ in range(int(count))]
    await asyncio.gather(*[server.start() for server in servers])
    print(servers[0].address, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # it ends with whoever started it, however that ends
    _kill(psutil.Process().children(recursive=True))
    os.kill(os.getpid(), signal.SIGTERM)


def main():
    sys.addaudithook(refuse_other_hosts)
    logging.disable(logging.WARNING)
    dask.config.set(_CONFIG)
    asyncio.run(_serve(*sys.argv[1:]))
