"""Is healthy, but prints nothing for a long time: each worker has one giant chunk."""

from concurrent.futures import ProcessPoolExecutor


def count(documents):
    grams = 0
    for document in documents:
        text = f"document {document} " * 2000
        grams += len({text[at : at + 3] for at in range(len(text))})
    return grams


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        print(sum(pool.map(count, [range(950_000), range(950_000, 1_900_000)])))
