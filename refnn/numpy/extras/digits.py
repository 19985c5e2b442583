"""The parts of a number: its sign, its whole part, its exponent, its bits and its divisors."""

import math

import numpy as np

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array, from_host
from refnn.core.dtypes import BOOL, DType, as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.conversion import convert
from refnn.numpy.formulas import formula
from refnn.numpy.promotion import as_float, as_number, float_pair, pair
from refnn.numpy.shapes import axis_or_flat, refuse_out
from refnn.ops.elementwise import to_dtype, widened
from refnn.transforms.control.while_loop import while_loop

__all__ = [
    "bitwise_count", "copysign", "divmod", "fabs", "fmax", "fmin", "fmod", "frexp", "gcd",
    "heaviside", "isneginf", "isposinf", "lcm", "ldexp", "logical_xor", "modf", "nextafter",
    "packbits", "rint", "signbit", "spacing", "trunc", "unpackbits",
]  # fmt: skip


def signbit(x: ArrayLike, /) -> Array:
    """Return whether the sign is negative, as it is for -0.0."""
    a = jnp.asarray(x)
    return (ops.bitcast(a, dtype=np.dtype(f"i{a.itemsize}")) if is_float(a.dtype) else a) < 0


@formula
def copysign(x1: Array, x2: Array, /) -> Array:
    """Return the magnitude of `x1` with the sign of `x2`."""
    return jnp.where(signbit(x1) == signbit(x2), x1, -x1)


def fabs(x: ArrayLike, /) -> Array:
    """Return the absolute value, as a float."""
    return abs(as_float(x))


@formula
def heaviside(x1: Array, x2: Array, /) -> Array:
    """Return 0 where `x1` is negative, 1 where it is positive, and `x2` where it is 0."""
    return jnp.where(x1 == 0, x2, (jnp.sign(x1) + 1) / 2)


def isposinf(x: ArrayLike, /, out: None = None) -> Array:
    """Return whether `x` is positive infinity."""
    refuse_out(out)
    return jnp.equal(x, math.inf)


def isneginf(x: ArrayLike, /, out: None = None) -> Array:
    """Return whether `x` is negative infinity."""
    refuse_out(out)
    return jnp.equal(x, -math.inf)


def logical_xor(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Return whether just one of the two is other than zero."""
    return jnp.logical_not(x) ^ jnp.logical_not(y)


def fmin(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Like `minimum`, but a NaN loses to a number. At a tie the gradient goes to `x2`."""
    return jnp.where(jnp.less(x1, x2) | jnp.isnan(x2), x1, x2)


def fmax(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Like `maximum`, but a NaN loses to a number. At a tie the gradient goes to `x2`."""
    return jnp.where(jnp.greater(x1, x2) | jnp.isnan(x2), x1, x2)


def trunc(x: ArrayLike) -> Array:
    """Round toward zero, keeping the dtype."""
    return jnp.where(jnp.less(x, 0), jnp.ceil(x), jnp.floor(x))


def rint(x: ArrayLike, /) -> Array:
    """Round to a whole number, as a float. A half goes to the even neighbour."""
    return jnp.round(as_float(x))


def modf(x: ArrayLike, /, out: None = None) -> tuple[Array, Array]:
    """Return the fractional part and the whole part, as floats with the sign of `x`."""
    refuse_out(out)
    a = as_float(x)
    finite = jnp.where(jnp.isinf(a), 0, a)
    return finite - trunc(finite), trunc(a)


def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the remainder that has the sign of `x1`, as C's does."""
    x, y = map(as_number, pair(x1, x2))
    if is_float(x.dtype):
        return copysign(copysign(x, 1) % abs(y), x)
    rest = x % y  # the least integer has no magnitude to take
    return jnp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """Return `x1 // x2` and `x1 % x2`."""
    return jnp.floor_divide(x1, x2), jnp.remainder(x1, x2)


def nextafter(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Return the float next to `x` in the direction of `y`. It has no gradient."""
    return ops.nextafter(*float_pair(x, y))


def spacing(x: ArrayLike, /) -> Array:
    """Return the step from `x` to the next float away from zero."""
    a = stop_gradient(as_float(x))
    return nextafter(a, copysign(math.inf, a)) - a


def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 * 2**x2` for an integer `x2`, even where that power alone would overflow."""
    x, n = as_float(x1), as_number(x2)
    if is_float(n.dtype):
        raise ValueError(f"The exponent of ldexp must be an integer, not {n.type}.")
    result = widened(x)
    reach = 3 * (jnp.finfo(result.dtype).maxexp - 2)
    n = jnp.clip(n, -reach, reach).astype(jnp.int32)
    for part in (n // 3, (n + 1) // 3, (n + 2) // 3):
        result = result * 2.0 ** part.astype(result.dtype)
    return convert(result, *x.type[1:])


def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """Return the mantissa, of a magnitude in [0.5, 1), and the int32 exponent that make up `x`.

    >>> frexp(12.0)[0].item(), frexp(12.0)[1].item()
    (0.75, 4)
    """
    a = as_float(x)
    size = abs(widened(a))
    limits, usual = jnp.finfo(size.dtype), (size > 0) & (size < math.inf)
    boost = jnp.where(size < float(limits.tiny), limits.nmant, 0)  # makes a subnormal one normal
    bits = ops.bitcast(ldexp(size, boost), dtype=np.dtype(f"i{size.itemsize}"))
    exponent = jnp.where(usual, (bits >> limits.nmant) + limits.minexp - boost, 0).astype(jnp.int32)
    return ldexp(a, -exponent), exponent


def gcd(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Return the greatest common divisor of integers, by Euclid's algorithm."""
    x, y = jnp.broadcast_arrays(*pair(x1, x2))
    if x.dtype.kind not in "iu":
        raise ValueError(f"Only integers have common divisors, not {x.dtype}.")

    def step(both: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = both
        return jnp.where(b == 0, a, b), a % b

    return jnp.abs(while_loop(lambda both: both[1].any(), step, (x, y))[0])


def lcm(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Return the least common multiple of integers."""
    x, y = pair(x1, x2)
    return abs(x) * (abs(y) // gcd(x, y))


def bitwise_count(x: ArrayLike, /) -> Array:
    """Count the bits that are set in the magnitude of each integer, as a uint8."""
    a = abs(as_number(x))
    places = jnp.arange(8 * a.itemsize, dtype=a.dtype)
    return (a[..., None] >> places & 1).sum(-1, dtype=jnp.uint8)


def view(x: Array, dtype: DTypeLike | None = None) -> Array:
    """Read the bytes of `x`, the lowest first, as another dtype. The last axis adapts."""
    a, target = jnp.asarray(x), as_dtype(x.dtype if dtype is None else dtype)
    if a.dtype == target:
        return a
    old, new = _word(a.dtype), _word(target)
    words = to_dtype(a, old) if a.dtype == BOOL else ops.bitcast(a, dtype=old)
    if old != new:
        if not a.ndim or a.shape[-1] * old.itemsize % new.itemsize:
            raise ShapeError(f"The last axis of {a.type} isn't a whole number of {target}.")
        narrow, wide = sorted([old.itemsize, new.itemsize])
        shifts = from_host(range(0, 8 * wide, 8 * narrow), np.dtype(f"u{wide}"))
        shape = (*a.shape[:-1], a.shape[-1] * old.itemsize // new.itemsize)
        if new.itemsize == narrow:
            words = to_dtype(words[..., None] >> shifts, new).reshape(shape)
        else:
            parts = to_dtype(words, new).reshape(*shape, len(shifts)) << shifts
            words = ops.sum(parts, axes=(a.ndim,), keepdims=False)
    return words != 0 if target == BOOL else ops.bitcast(words, dtype=target)


def _word(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _places(bitorder: str) -> Array:
    if bitorder not in ("big", "little"):
        raise ValueError(f'The bitorder must be "big" or "little", not {bitorder!r}.')
    return jnp.arange(8, dtype=jnp.uint8)[:: -1 if bitorder == "big" else 1]


def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Array:
    """Pack each eight booleans or integers along `axis` into a uint8, padding the last with 0."""
    x, axis = axis_or_flat(a, axis)
    if is_float(x.dtype):
        raise TypeError(f"packbits takes booleans or integers, not {x.type}.")
    x = jnp.moveaxis(x != 0, axis, -1).astype(jnp.uint8)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 8)])
    octets = x.reshape(*x.shape[:-1], x.shape[-1] // 8, 8) << _places(bitorder)
    return jnp.moveaxis(octets.sum(-1, dtype=jnp.uint8), -1, axis)


def unpackbits(
    a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    """Undo `packbits`. `count` says how many bits to keep, or if negative how many to drop."""
    x, axis = axis_or_flat(a, axis)
    if x.dtype != jnp.uint8:
        raise TypeError(f"unpackbits takes uint8, not {x.type}.")
    x = jnp.moveaxis(x, axis, -1)
    bits = (x[..., None] >> _places(bitorder) & 1).reshape(*x.shape[:-1], 8 * x.shape[-1])
    bits = jnp.pad(bits, [(0, 0)] * (x.ndim - 1) + [(0, max((count or 0) - bits.shape[-1], 0))])
    return jnp.moveaxis(bits[..., :count], -1, axis)
