from concurrent.futures import ProcessPoolExecutor

import fsspec
from scene import SERVER, play


def fetch():
    return fsspec.filesystem("http").cat_file(f"{SERVER}/data")


def main():
    fetch()
    with ProcessPoolExecutor(1) as pool:
        pool.submit(fetch).result()


play(main)
