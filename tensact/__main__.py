"""`python -m tensact`."""

import sys

from tensact.cli.command import main

if __name__ == "__main__":
    sys.exit(main())
