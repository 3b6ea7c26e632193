import multiprocessing
import threading
import time

from loguru import logger
from scene import CONTROL, play


def chatter():
    for _ in range(20):
        logger.info("x" * 100_000)


def main():
    logger.remove()
    logger.add(lambda message: time.sleep(0.005), enqueue=not CONTROL)
    thread = threading.Thread(target=chatter)
    thread.start()
    while thread.is_alive():
        child = multiprocessing.Process(target=int)
        child.start()
        child.join()


play(main)
