"""Run `refnn conform` with one of the faults of `semantic/` in place.

python tests/faults/semantic_faults.py "getters run in reverse" -k GET-2
"""

import os
import sys

from semantic import planted

from refnn.cli import main

if __name__ == "__main__":
    os.environ["REFNN_START_METHOD"] = "fork"  # a new interpreter would lack the fault
    with planted(sys.argv[1]):
        sys.exit(main(["conform", "--backend", "reference", *sys.argv[2:]]))
