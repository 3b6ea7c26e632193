"""The script that start_up.py compares by: it begins as a trainer does."""

import sys

import start_up
from transformers import AutoTokenizer, BertModel  # noqa: F401

if __name__ == "__main__":
    start_up.main(sys.argv[1], int(sys.argv[2]))
