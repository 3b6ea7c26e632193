from filelock import FileLock
from scene import play


def write_index():
    with FileLock("store.lock", is_singleton=True) as _:
        pass


def main():
    with FileLock("store.lock", is_singleton=True):
        write_index()


play(main)
