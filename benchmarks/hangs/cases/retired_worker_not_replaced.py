from concurrent.futures import ProcessPoolExecutor

from scene import CONTROL, play


def main():
    with ProcessPoolExecutor(1, max_tasks_per_child=None if CONTROL else 2) as pool:
        futures = [pool.submit(abs, number) for number in range(6)]
        for future in futures:
            future.result()


if __name__ == "__main__":
    play(main)
