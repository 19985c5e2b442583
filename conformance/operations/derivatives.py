"""A derivative rule is right if it agrees with finite differences of its operation.

A gradient is a function too, so checking it in its turn checks the next order.
"""

from collections.abc import Callable, Sequence

import numpy as np

from refnn.conformance.compare import assert_within
from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.samples import Sample
from refnn.core.array import Array, from_host
from refnn.core.autodiff import or_zeros, pull_back
from refnn.core.dtypes import is_float
from refnn.ops.composite import Composite

Function = Callable[..., Sequence[Array]]

_EPS = float(np.finfo(np.float64).eps)
# A central difference is off by about STEP**2 through curvature and EPS / STEP through rounding.
# This step makes both about EPS**(2/3), and the tolerance leaves 400 times that for the constants.
STEP = _EPS ** (1 / 3)
TOLERANCE = _EPS ** (1 / 2)


def backward(function: Function, count: int) -> Function:
    """Return the function from `count` arguments and the results' cotangents to the arguments'.

    Only floats have cotangents. If there are fewer than results, the first results get them.
    """

    def gradient(*arrays: Array) -> Sequence[Array]:
        args, cotangents = arrays[:count], arrays[count:]
        floats = [is_float(x.dtype) for x in args]
        found = or_zeros(pull_back(function, args, floats, cotangents), args)
        return [g for g, wanted in zip(found, floats, strict=True) if wanted]

    return gradient


def gradient_sample(sample: Sample, cotangent: Data) -> Sample:
    """Return the gradient of a sample's first result, as a sample of an operation of its own."""
    op, args, params = sample
    definition = backward(lambda *xs: op.results(*xs, **params), len(args))
    return Sample(Composite(definition, f"the gradient of {op.name}"), [*args, cotangent], {})


def check_derivatives(
    function: Function, args: Sequence[Data], order: int, rng: np.random.Generator, what: str
) -> None:
    """Check a function of float64 arrays, and of integers, up to this order of derivative.

    For random `w` and `v`, the gradient of `w . f` along `v` must be the slope of `w . f`.
    """

    def run(f: Function, *arrays: Data) -> list[Data]:
        return [y.numpy() for y in f(*[from_host(x, x.dtype) for x in arrays])]

    def weighted(i: int, step: Data) -> Data:
        moved = run(function, *args[:i], np.asarray(args[i] + step), *args[i + 1 :])
        return np.concatenate([np.ravel(w * y) for w, y in zip(weights, moved, strict=True)])

    weights = [np.asarray(rng.uniform(-1, 1, y.shape)) for y in run(function, *args)]
    gradient = backward(function, len(args))
    floats = [i for i, x in enumerate(args) if is_float(x.dtype)]
    for i, found in zip(floats, run(gradient, *args, *weights), strict=True):
        assert found.shape == args[i].shape, f"{what}: gradient {i} has the shape {found.shape}"
        direction = rng.uniform(-1, 1, found.shape)
        ends = {n: weighted(i, n * STEP * direction) for n in (-2, -1, 1, 2)}
        slope, coarse = ((ends[n] - ends[-n]) / (2 * n * STEP) for n in (1, 2))
        # Doubling the step shows three times the part of the error that is due to curvature.
        bound = np.sum(np.abs(coarse - slope) + TOLERANCE * (np.abs(ends[1]) + np.abs(slope)))
        bound += TOLERANCE * np.sum(np.abs(direction))  # results may cancel, but not their errors
        assert_within(np.sum(found * direction), slope.sum(), bound, f"{what}, by argument {i}")
    if order > 1:
        check_derivatives(gradient, [*args, *weights], order - 1, rng, f"the gradient of {what}")
