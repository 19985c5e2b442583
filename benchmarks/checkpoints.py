"""The memory that saving and loading 1 GB needs, beyond the arrays themselves.

Most of it is outside Python's allocator, so each figure is the peak resident size of a new process.
"""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from measure import Row, report

from refnn import checkpoint, variables
from refnn import numpy as jnp

TOTAL = 10**9  # bytes


def peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def extra_bytes(action: str, count: int, path: str) -> int:
    before = peak()
    if action == "load":
        checkpoint.load(path)
    else:
        # An outer product fills each array with no temporary as large, which would set the peak.
        column, row = jnp.arange(TOTAL / 4 / count / 1000)[:, None], jnp.arange(1000.0)
        weights = [variables.Variable(column * row) for _ in range(count)]
        getattr(checkpoint.Checkpoint(weights=weights), action)(path)
    return peak() - before - TOTAL


def rows(path: str) -> Iterator[Row]:
    for count in 1, 1000:
        for action in "write", "load", "restore":
            command = [sys.executable, __file__, action, str(count), path]
            extra = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            what = f"{action} {count:,} array{'s' * (count > 1)}: memory beyond the arrays"
            yield Row(what, "GB", TOTAL / 1e9, extra / 1e9, 1.2)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(extra_bytes(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(report(rows(f"{folder}/model")))
