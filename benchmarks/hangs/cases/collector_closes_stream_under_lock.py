import gc
import random

import httpx
from scene import CONTROL, SERVER, play

client = httpx.Client(trust_env=False, verify=False)


def peek():
    response = client.send(client.build_request("GET", f"{SERVER}/data"), stream=True)
    chunks = response.iter_bytes()
    next(chunks)
    if CONTROL:
        chunks.close()
        response.close()
    reader = {"chunks": chunks}
    reader["owner"] = reader


def main():
    for _ in range(20):
        # Moving the collector's next run about loses the race in seconds, and not in days.
        gc.collect(0)
        gc.set_threshold(random.randint(100, 300), 0, 1000)
        peek()
        peek()


play(main)
