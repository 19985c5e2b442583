"""A batching rule is right if each row of its results is right for that row's arguments."""

import itertools
from collections.abc import Sequence

import numpy as np

import refnn
from refnn.backends import Backend
from refnn.conformance.operations.bounds import truth
from refnn.conformance.operations.checks import assert_right, download, upload
from refnn.conformance.operations.entries import source
from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.samples import Sample

Mapped = tuple[bool, ...]


def ways_to_map(sample: Sample) -> list[Mapped]:
    """List which arguments are mapped in each try. Up to three, that is every nonempty subset."""
    name, count = sample.op.name, len(sample.args)
    ways = [way for way in itertools.product([False, True], repeat=count) if any(way)]
    if sample.op.definition and source(name) != name:
        # A fused gradient trusts its results to be those of its arguments, so they go together.
        return [way for way in ways if len(set(way[1:])) == 1]
    return [way for way in ways if count <= 3 or sum(way) in (1, count)]


def check_batching(rows: Sequence[Sample], counts: Sequence[int], backend: Backend) -> None:
    """Check `vmap` over the first `count` of these fillings of one call, for each count.

    A shared argument is taken from the first row.
    """
    op, shared, params = first = rows[0]
    columns = [np.stack(column) for column in zip(*[row.args for row in rows], strict=True)]
    first_truth = truth(*first)

    def pick(mapped: Mapped, index: int | slice) -> list[Data]:
        return [np.asarray(xs[index]) if m else x for m, xs, x in zip(mapped, columns, shared)]

    for mapped in ways_to_map(first):
        truths = [first_truth, *(truth(op, pick(mapped, i), params) for i in range(1, len(rows)))]
        in_axes = [0 if m else None for m in mapped]
        function = refnn.vmap(lambda *xs: op.results(*xs, **params), in_axes)
        for count in counts:
            what = f"{first} with {count} rows and in_axes={in_axes}"
            results = download(function(*upload(pick(mapped, slice(count)), backend)), backend)
            wanted = [((count, *t.value.shape), t.value.dtype) for t in first_truth]
            assert [(y.shape, y.dtype) for y in results] == wanted, what
            for i in range(count):
                assert_right(op.name, [y[i, ...] for y in results], truths[i], f"row {i} of {what}")
