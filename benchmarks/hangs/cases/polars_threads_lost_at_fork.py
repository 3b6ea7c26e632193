import multiprocessing

import polars
from scene import CONTROL, play


def load():
    polars.read_parquet("rows.parquet")


def main():
    polars.DataFrame({"a": range(100), "b": range(100)}).write_parquet("rows.parquet")
    polars.scan_parquet("rows.parquet").select(polars.len()).collect()
    child = multiprocessing.get_context("spawn" if CONTROL else "fork").Process(target=load)
    child.start()
    child.join()


if __name__ == "__main__":
    play(main)
