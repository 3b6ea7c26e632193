import multiprocessing
import threading

import h5py
from scene import play

with h5py.File("table.h5", "w") as table:
    table.create_dataset("rows", data=range(200_000), compression="gzip")


def scan():
    with h5py.File("table.h5") as table:
        for _ in range(10):
            table["rows"][:]


def count():
    h5py.File("table.h5").close()


def main():
    reader = threading.Thread(target=scan)
    reader.start()
    child = multiprocessing.Process(target=count)
    child.start()
    child.join()
    reader.join()


play(main)
