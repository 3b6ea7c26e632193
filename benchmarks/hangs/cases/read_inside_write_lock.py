import threading
import time

import fasteners
from scene import play


def update(guard):
    with guard.write_lock():
        pass


def main():
    guard = fasteners.ReaderWriterLock()
    other = threading.Thread(target=update, args=(guard,))
    with guard.write_lock():
        other.start()
        time.sleep(0.1)
        with guard.read_lock():
            pass
    other.join()


play(main)
