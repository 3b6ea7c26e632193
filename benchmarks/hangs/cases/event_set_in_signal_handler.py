import multiprocessing
import os
import signal
import threading

from scene import CONTROL, play


def main():
    done = threading.Event() if CONTROL else multiprocessing.Event()

    def finish(number, frame):
        done.set()

    signal.signal(signal.SIGUSR1, finish)
    threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    while not done.is_set():
        pass


play(main)
