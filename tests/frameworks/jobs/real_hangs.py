"""Hangs in real libraries. Each prints "ready" just before the line that is marked "here"."""

import multiprocessing
import os
import pathlib
import sys
import threading
import time


def ready():
    os.write(1, b"ready\n")


def in_a_fork(function):
    worker = multiprocessing.get_context("fork").Process(target=function)
    worker.start()
    worker.join()


def fsspec_file():
    import functools
    import http.server

    import fsspec

    def read():
        ready()
        shard.read(1)  # here

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=".")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    pathlib.Path("shard").write_bytes(bytes(1000))
    shard = fsspec.open(f"http://127.0.0.1:{server.server_port}/shard").open()
    in_a_fork(read)


def grpc_channel():
    from concurrent.futures import ThreadPoolExecutor

    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    import grpc

    def ask():
        ready()
        echo(b"row")  # here

    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Rows", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    echo = channel.unary_unary("/Rows/Echo")
    echo(b"row")
    in_a_fork(ask)


def polars_frame():
    import polars

    def count():
        ready()
        rows.group_by("n").len().sort("n")  # here

    rows = polars.DataFrame({"n": range(100_000)})
    rows.group_by("n").len().sort("n")
    in_a_fork(count)


def opencv_resize():
    import cv2
    import numpy
    import psutil

    def blur():
        ready()
        cv2.setNumThreads(1)  # here

    cv2.setNumThreads(4)
    cv2.resize(numpy.zeros((2000, 2000, 3), "uint8"), (3000, 3000))
    # OpenCV's threads spin for a while before they sleep. The one that runs is this one.
    threads = psutil.Process().threads()
    while sum(psutil.Process(each.id).status() != "sleeping" for each in threads) > 1:
        time.sleep(0.05)
    in_a_fork(blur)


def hub_cache_lock():
    from huggingface_hub.utils import WeakFileLock

    def download():
        with WeakFileLock("weights.safetensors.lock"):
            taken.set()
            time.sleep(3600)

    taken = multiprocessing.Event()
    multiprocessing.get_context("fork").Process(target=download).start()
    taken.wait()
    ready()
    with WeakFileLock("weights.safetensors.lock"):  # here
        pass


def joblib_task():
    import joblib

    def fit(fold):
        if fold == 3:
            ready()
            time.sleep(3600)  # here

    joblib.Parallel(2)(joblib.delayed(fit)(fold) for fold in range(8))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
