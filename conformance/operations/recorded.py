"""Some samples have answers recorded from JAX. This says which, and how the file lays them out.

A recording holds a sample's arguments, JAX's results, and for the gradient a cotangent
and JAX's gradients. The parameters are the recipe's.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from refnn.conformance.operations.derivatives import gradient_sample
from refnn.conformance.operations.entries import ENTRIES
from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.samples import Sample, draw, dtypes


def differentiable(name: str) -> bool:
    """Say whether an operation maps floats to floats, with a derivative that is its slope."""
    return "float64" in dtypes(name) and ENTRIES[name].has_slope


def chosen(name: str) -> Iterator[tuple[str, Sample]]:
    """Yield the samples of an operation that are recorded, each with its key in the file."""
    rng = np.random.default_rng(0)
    for dtype in [dtype for dtype in dtypes(name) if dtype in ("float32", "int32")] or dtypes(name):
        for group in ("ordinary", "edges"):
            for i, sample in enumerate(draw(name, dtype, group, rng)):
                # JAX lets a NaN leak from one group of channels to another, a stated difference.
                if group != "edges" or sample.params.get("groups", 1) == 1:
                    yield f"{name}/{dtype}/{group}/{i}", sample


def read(name: str, vectors: Mapping[str, Data]) -> Iterator[tuple[Sample, list[Data]]]:
    """Yield an operation's recorded samples, and those of its gradient, with JAX's answers."""

    def arrays(prefix: str) -> list[Data]:
        found: list[Data] = []
        while (key := f"{prefix}{len(found)}") in vectors:
            found.append(vectors[key])
        return found

    for key, drawn in chosen(name):
        sample, results = drawn._replace(args=arrays(f"{key}/x")), arrays(f"{key}/y")
        if not results or str(sample) != str(drawn):
            raise LookupError(
                f"{drawn} has no recording. "
                f"Run `python -m refnn.conformance.recording.operations {name}`."
            )
        yield sample, results
        for cotangent in arrays(f"{key}/dy"):
            yield gradient_sample(sample, cotangent), arrays(f"{key}/dx")
