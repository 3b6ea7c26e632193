"""`python -m unstuck`."""

import sys

from unstuck._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
