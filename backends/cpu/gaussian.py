"""The error function and its inverse, for drawing normal numbers without importing SciPy.

That import takes longer than all the rest of a small model's start.
"""

import functools
import math

import numpy as np

from refnn.backends.cpu.blocks import flat_blocks, rounded_like
from refnn.backends.cpu.primitives import REFERENCE
from refnn.backends.interface import Buffer, Kernel

_FEW = 64

# erfinv(x) / x is a very smooth function of u = log(_SHIFT - log(1 - x * x)). For any float32 below
# 1, u lies in _SPAN, and a polynomial of this degree errs there by 3e-9: a twentieth of an ulp.
_SHIFT, _DEGREE = 6.0, 16
_SPAN = math.log(_SHIFT), math.log(_SHIFT + 16)


@rounded_like(0)
def erf(x: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    if x.size > _FEW:
        out[...] = REFERENCE.erf(x)
    else:
        out.flat = [math.erf(value) for value in x.flat]
    return out


@rounded_like(0)
def erfinv(x: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    if x.dtype == np.float64:
        out[...] = REFERENCE.erfinv(x)
        return out
    highest, *others = _coefficients()
    for source, y in flat_blocks(x, out):
        wide = source.astype(np.float64)
        u = np.log(_SHIFT - np.log(1 - wide * wide)) - sum(_SPAN) / 2
        ratio = np.full_like(u, highest)
        for coefficient in others:
            ratio *= u
            ratio += coefficient
        np.multiply(np.abs(ratio), wide, y, casting="same_kind")  # at x = ±1 the ratio is infinite
    return out


@functools.cache
def _coefficients() -> list[float]:
    """Interpolate at Chebyshev's nodes, from the standard library's normal distribution."""
    from statistics import NormalDist

    nodes = np.cos(np.pi * (np.arange(_DEGREE + 1) + 0.5) / (_DEGREE + 1))
    u = nodes * (_SPAN[1] - _SPAN[0]) / 2
    w = np.exp(u + sum(_SPAN) / 2) - _SHIFT
    x = np.sqrt(-np.expm1(-w))
    tails = np.exp(-w) / (1 + x) / 2  # (1 - x) / 2, without the cancellation
    roots = -np.array([NormalDist().inv_cdf(tail) for tail in tails]) / math.sqrt(2)
    coefficients: list[float] = np.linalg.solve(np.vander(u), roots / x).tolist()
    return coefficients


KERNELS: dict[str, Kernel] = {"erf": erf, "erfinv": erfinv}
