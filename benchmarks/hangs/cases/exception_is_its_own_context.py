import contextlib

from scene import play


def main():
    with contextlib.suppress(KeyError):
        try:
            int("seven")
        except ValueError as error:
            error.__context__ = error
            {}["fallback"]


play(main)
