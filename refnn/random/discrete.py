"""Random choices: coins, dice, categories and shuffles."""

import math
import operator
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import DType, as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.numpy.promotion import as_float
from refnn.numpy.shapes import as_axis
from refnn.random.floats import fractions, gumbel, is_high_precision
from refnn.random.keys import as_full_width, as_key, as_shape, bits, fitted_shape, split


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None, mode: str = "low") -> Array:
    """Draw booleans that are true with probability `p`, a float that broadcasts to `shape`.

    `mode="high"` spends twice the bits, to resolve probabilities below the dtype's epsilon.

    >>> bernoulli(refnn.random.PRNGKey(42), 0.5, (4,))
    Array([ True, False, False, False], dtype=bool)
    """
    key, p = as_key(key), jnp.asarray(p)
    if not is_float(p.dtype):
        raise TypeError(f"bernoulli's p is a probability, so it must be a float, not {p.type}.")
    shape = fitted_shape(shape, p=p.shape)
    if not is_high_precision(mode):
        return jnp.less(fractions(key, shape, p.dtype), p)
    coarse, fine = fractions(key, (2, *shape), p.dtype)
    return jnp.less(fine * float(jnp.finfo(p.dtype).eps), p - coarse)


def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = None) -> Array:
    """Draw integers uniformly from [minval, maxval), cut down to the range of `dtype`.

    The bounds broadcast to `shape`. An empty range gives `minval`. A dtype that isn't an integer
    raises TypeError.

    >>> randint(refnn.random.PRNGKey(0), (4,), 0, 9)
    Array([4, 3, 2, 1], dtype=int32)
    """
    key, dtype = as_key(key), as_dtype(int if dtype is None else dtype)
    if dtype.kind not in "iu":
        raise TypeError(f"randint draws integers, not {dtype}. For floats use `uniform`.")
    (low, _), (high, cut_short) = _saturated(minval, dtype), _saturated(maxval, dtype)
    shape = fitted_shape(shape, minval=low.shape, maxval=high.shape)

    word = np.dtype(f"u{max(dtype.itemsize, 4)}")  # unsigned, so all that follows wraps around
    start = low.astype(word)
    span = jnp.where(high > low, high.astype(word) - start + cut_short, 1)
    # One word modulo the span would favour small results, so reduce a number of two words.
    upper, lower = (bits(half, shape, word) for half in split(key))
    root = 2 ** (4 * word.itemsize) % span
    offset = (upper % span * (root * root % span) + lower % span) % span
    return (start + jnp.where(span == 0, lower, offset)).astype(dtype)  # 0 is the whole range


def categorical(
    key: Any,
    logits: Any,
    axis: int = -1,
    shape: Any = None,
    replace: bool = True,
    mode: str | None = None,
) -> Array:
    """Draw indices along `axis` with the probabilities `softmax(logits, axis)`.

    `shape` ends with the other axes of `logits`, and any axes before those hold repeated draws.
    Without `replace` the repeats differ, and more of them than categories raises ValueError.
    """
    key, logits = as_key(key), jnp.asarray(logits)
    if not is_float(logits.dtype):
        raise ValueError(f"logits must be floats, not {logits.type}. Convert with `.astype`.")
    axis = as_axis(axis, logits.ndim) - logits.ndim  # from the end, since repeats go in front
    *others, categories = jnp.moveaxis(logits, axis, -1).shape
    shape = fitted_shape(shape, **{"the logits' other axes": tuple(others)})
    # Add Gumbel noise, and each category comes out on top with just its probability.
    if replace:
        place = len(shape) + axis + 1
        noise = gumbel(key, (*shape[:place], categories, *shape[place:]), logits.dtype, mode)
        return jnp.argmax(noise + logits, axis)
    leading = len(shape) - len(others)
    draws = math.prod(shape[:leading])
    _check_enough(draws, categories)
    if shape[leading:] != tuple(others):
        raise ShapeError(f"Without replacement, {shape} must end in exactly {tuple(others)}.")
    ranking = _argsort(-(gumbel(key, logits.shape, logits.dtype, mode) + logits), axis)
    return jnp.moveaxis(ranking, axis, 0)[:draws].reshape(shape).astype(np.int32)


def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Array:
    """Shuffle `x` along `axis`, or `arange(x)` if `x` is an integer.

    With `independent`, each line along the axis gets an order of its own.

    >>> permutation(refnn.random.PRNGKey(0), 9)
    Array([0, 1, 8, 5, 6, 4, 3, 2, 7], dtype=int32)
    """
    key = as_key(key)
    deck = jnp.asarray(x) if jnp.ndim(x) else jnp.arange(_count(x))
    axis = as_axis(axis, deck.ndim)
    if deck.ndim > 1 and not independent:
        return jnp.take(deck, permutation(key, deck.shape[axis]), axis)
    # Sort by random words, often enough that two elements are unlikely to tie every time.
    for _ in range(math.ceil(3 * math.log2(max(deck.size, 1)) / 32)):
        key, subkey = split(key)
        deck = jnp.take_along_axis(deck, _argsort(bits(subkey, deck.shape, np.uint32), axis), axis)
    return deck


def choice(
    key: Any,
    a: Any,
    shape: Any = (),
    replace: bool = True,
    p: Any = None,
    axis: int = 0,
    mode: str | None = None,
) -> Array:
    """Draw slices of `a` along `axis`, or numbers below `a` if it is an integer.

    `shape` takes the place of that axis, and `p` holds a weight for each slice. ValueError means
    that there are too few slices, or the wrong number of weights.
    """
    key, shape = as_key(key), as_shape(shape)
    if jnp.ndim(a):
        a = jnp.asarray(a)
        size = a.shape[as_axis(axis, a.ndim)]
        return jnp.take(a, choice(key, size, shape, replace, p, mode=mode), axis)
    size, draws = _count(a), math.prod(shape)
    if not draws:
        return jnp.zeros(shape, int)
    if size < 1:
        raise ValueError("There is nothing to choose from: `a` must be positive, or not empty.")
    if not replace:
        _check_enough(draws, size)
    if p is None:
        if replace:
            return randint(key, shape, 0, size)
        return permutation(key, size)[:draws].reshape(shape)
    p = jnp.asarray(p)
    if p.shape != (size,):
        raise ShapeError(f"p needs one weight for each of {size} choices, but is {p.type}.")
    if not replace:
        return categorical(key, jnp.log(p), shape=shape, replace=False, mode=mode).astype(int)
    totals = _running_totals(as_float(p))
    return _first_to_reach(totals, totals[-1] * (1 - fractions(key, shape, totals.dtype)))


def _count(n: Any) -> int:
    if not hasattr(n, "__index__"):
        raise TypeError(f"Expected an integer or an array with at least one axis, not {n!r}.")
    return operator.index(n)


def _check_enough(draws: int, size: int) -> None:
    if draws > size:
        raise ValueError(f"Can't draw {draws} different ones from {size}. Use `replace=True`.")


def _saturated(bound: Any, dtype: DType) -> tuple[Array, Array]:
    """Return the number of `dtype` nearest to the bound, and whether the bound is above it."""
    bound = as_full_width(bound)
    if bound.dtype.kind not in "iu":
        bound = bound.astype(int)
    own, wanted = np.iinfo(bound.dtype), np.iinfo(dtype)
    nearest = jnp.clip(bound, max(own.min, wanted.min), min(own.max, wanted.max))
    return nearest.astype(dtype), bound > nearest


def _argsort(x: Array, axis: int) -> Array:
    return jnp.moveaxis(ops.argsort(jnp.moveaxis(x, axis, -1), dtype=as_dtype(int)), -1, axis)


def _running_totals(p: Array, block: int = 16) -> Array:
    """`cumsum` in blocks, as JAX adds it up. In one long run, small weights would round away."""
    if len(p) <= block:
        return jnp.cumsum(p)
    padded = jnp.concatenate([p, jnp.zeros(-len(p) % block, p.dtype)])
    within = jnp.cumsum(padded.reshape(-1, block), 1)
    before = jnp.concatenate([jnp.zeros(1, p.dtype), _running_totals(within[:, -1])[:-1]])
    return (within + before[:, None]).ravel()[: len(p)]


def _first_to_reach(totals: Array, targets: Array) -> Array:
    """Find by bisection the index of the first total that is at least each target."""
    low, high = jnp.zeros(targets.shape, int), jnp.full(targets.shape, len(totals), int)
    for _ in range(len(totals).bit_length()):
        middle = low + (high - low) // 2
        short = totals[middle] < targets
        low, high = jnp.where(short, middle, low), jnp.where(short, high, middle)
    return high
