from concurrent.futures import ProcessPoolExecutor

from scene import play


def main():
    pool = ProcessPoolExecutor(1)
    pool.submit(abs, -1).result()
    spare = pool.submit(abs, -2)
    spare.cancel()
    pool.shutdown()


play(main)
