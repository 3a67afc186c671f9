"""`python -m tensact`."""

import sys

from tensact.cli import main

if __name__ == "__main__":
    sys.exit(main())
