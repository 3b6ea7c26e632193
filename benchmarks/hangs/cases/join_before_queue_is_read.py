import multiprocessing

from scene import CONTROL, play


def produce(results):
    results.put(bytes(500_000))


def main():
    results = multiprocessing.Queue()
    child = multiprocessing.Process(target=produce, args=(results,))
    child.start()
    if CONTROL:
        results.get()
    child.join()


play(main)
