"""The error function and its inverse in float32, without SciPy.

Importing that takes longer than all the rest of a small model's start, and its `erf` is slow.
"""

import functools
import math

import numpy as np

from refnn.backends.cpu.kernels.blocks import flat_blocks
from refnn.backends.cpu.kernels.widening import rounded_like
from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference import KERNELS as REFERENCE

_REACH, _STEPS = 4, 2048  # beyond 4, erf rounds to 1 in float32; the table has this many to a unit

# erfinv(x) / x is a very smooth function of u = log(_SHIFT - log(1 - x * x)). For any float32 below
# 1, u lies in _SPAN, and a polynomial of this degree errs there by 3e-9: a twentieth of an ulp.
_SHIFT, _DEGREE = 6.0, 16
_SPAN = math.log(_SHIFT), math.log(_SHIFT + 16)


@rounded_like(0)
def erf(x: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    if not x.shape:  # not by size, which changes as the compiler cuts and joins arrays
        out[...] = math.erf(x)
    elif x.dtype == np.float64:
        out[...] = REFERENCE["erf"](x)
    else:
        values, slopes = _erf_table()
        for source, y in flat_blocks(x, out):
            # From the nearest entry e, at a distance d: erf(e) + d * erf'(e) * (1 - d * e).
            d = np.clip(source, -_REACH, _REACH) * _STEPS
            entry = np.rint(d)
            index = entry.astype(np.intp) + _REACH * _STEPS
            d -= entry
            d *= 1 - d * entry / _STEPS**2
            d *= slopes.take(index, mode="clip")  # NaN has some index, and stays NaN in d
            np.add(values.take(index, mode="clip"), d, y)
    return out


@rounded_like(0)
def erfinv(x: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    if x.dtype == np.float64:
        out[...] = REFERENCE["erfinv"](x)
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
def _erf_table() -> tuple[Buffer, Buffer]:
    x = np.arange(-_REACH * _STEPS, _REACH * _STEPS + 1) / _STEPS
    slopes = 2 / math.sqrt(math.pi) * np.exp(-x * x) / _STEPS
    return np.array(list(map(math.erf, x)), np.float32), slopes.astype(np.float32)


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
