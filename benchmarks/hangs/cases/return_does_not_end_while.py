import asteval
from scene import play

SCRIPT = """
def first_even(numbers):
    at = 0
    while at < len(numbers):
        if numbers[at] % 2 == 0:
            return at
        at += 1
"""


def main():
    evaluate = asteval.Interpreter(use_numpy=False)
    evaluate(SCRIPT)
    evaluate("first_even([3, 5, 8])")


play(main)
