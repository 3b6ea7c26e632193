import subprocess

from scene import CONTROL, play

# It stands in for ffmpeg, and writes as much to stderr as it reads.
ENCODER = ["sh", "-c", "exec cat >&2"]


def main():
    errors = subprocess.DEVNULL if CONTROL else subprocess.PIPE
    with subprocess.Popen(ENCODER, stdin=subprocess.PIPE, stderr=errors) as encoder:
        for _ in range(100):
            encoder.stdin.write(bytes(10_000))


play(main)
