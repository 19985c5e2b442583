"""`python -m refnn` is the `refnn` command."""

import sys

from refnn.cli import main

if __name__ == "__main__":
    sys.exit(main())
