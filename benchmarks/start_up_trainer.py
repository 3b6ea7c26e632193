"""Runs start_up.py in a script that begins as a trainer does, by importing transformers."""

import sys

import start_up
from transformers import AutoTokenizer, BertModel  # noqa: F401

if __name__ == "__main__":
    start_up.main(sys.argv[1], int(sys.argv[2]))
