"""Random choices: coins, dice, categories and shuffles."""

import math
import operator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import DType, Shape, as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, ShapeLike
from refnn.numpy.promotion import as_float
from refnn.numpy.reductions import scale_of
from refnn.numpy.shapes import as_axis
from refnn.ops.checks import check
from refnn.ops.elementwise import to_dtype, widened
from refnn.random.floats import fractions, gumbel, is_at_hand, is_high_precision
from refnn.random.keys import as_full_width, as_key, as_shape, bits, fitted_shape, fold_in, split

_RARE = 2.0**-12  # below this, one float32 fraction misstates a probability by 1 in 2,000 or more


def bernoulli(
    key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None, mode: str = "low"
) -> Array:
    """Draw booleans that are true with probability `p`, a float that broadcasts to `shape`.

    A probability near 0 or 1 takes twice the bits to resolve. `mode="high"` spends them on any.

    >>> bernoulli(refnn.random.PRNGKey(42), 0.5, (4,))
    Array([ True, False, False, False], dtype=bool)
    """
    key, p = as_key(key), widened(jnp.asarray(p))
    if not is_float(p.dtype):
        raise TypeError(f"bernoulli's p is a probability, so it must be a float, not {p.type}.")
    shape = fitted_shape(shape, p=p.shape)
    high = is_high_precision(mode)
    if not high and is_at_hand(p) and not _is_rare(p.numpy()).any():
        return jnp.less(fractions(key, shape, p.dtype), p)
    coarse, fine = fractions(key, (2, *shape), p.dtype)  # `coarse` is the draw above
    digits = jnp.where(high | _is_rare(p), fine * float(jnp.finfo(p.dtype).eps), 0)
    return jnp.less(digits, p - coarse)


def randint(
    key: ArrayLike,
    shape: ShapeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw integers uniformly from [minval, maxval), cut down to the range of `dtype`.

    The bounds broadcast to `shape`. An empty range gives `minval`. A range that the dtype has no
    number of raises OverflowError, and a dtype that isn't an integer TypeError.

    >>> randint(refnn.random.PRNGKey(0), (4,), 0, 9)
    Array([4, 3, 2, 1], dtype=int32)
    """
    key, dtype = as_key(key), as_dtype(int if dtype is None else dtype)
    if dtype.kind not in "iu":
        raise TypeError(f"randint draws integers, not {dtype}. For floats use `uniform`.")
    minval, maxval = _integer_bound(minval), _integer_bound(maxval)
    shape = fitted_shape(shape, minval=np.shape(minval), maxval=np.shape(maxval))
    low, high, cut_short = _range_within(dtype, minval, maxval)

    word = np.dtype(f"u{max(dtype.itemsize, 4)}")  # unsigned, so all that follows wraps around
    start = low.astype(word)
    span = jnp.where(high > low, high.astype(word) - start + cut_short, 1)
    # One word modulo the span would favour small results, so reduce a number of two words.
    upper, lower = (bits(half, shape, word) for half in split(key))
    root = 2 ** (4 * word.itemsize) % span
    offset = (upper % span * (root * root % span) + lower % span) % span
    # If `root * root` wraps around to 0, only `lower` counts, and its last lap of the span is cut
    # short. For a huge span that is a large bias, so such a word is replaced.
    huge = 2 ** (8 * word.itemsize - 8)
    known = isinstance(minval, int) and isinstance(maxval, int)
    if dtype.itemsize == word.itemsize and not (known and maxval - minval <= huge):
        unfair = (span > huge) & (lower - offset > -span)
        offset = jnp.where(unfair, _below(fold_in(key, 2), shape, span), offset)
    return (start + jnp.where(span == 0, lower, offset)).astype(dtype)  # 0 is the whole range


def categorical(
    key: ArrayLike,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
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
    logits = widened(logits)
    peak = jnp.max(logits, axis, keepdims=True, initial=-math.inf)
    logits = logits - jnp.where(jnp.isfinite(peak), peak, 0)  # huge ones would swallow the noise
    draw = _deep_gumbel if mode is None and categories > 1 / _RARE else partial(gumbel, mode=mode)
    # Add Gumbel noise, and each category comes out on top with just its probability.
    if replace:
        place = len(shape) + axis + 1
        noise = draw(key, (*shape[:place], categories, *shape[place:]), logits.dtype)
        return jnp.argmax(noise + logits, axis)
    leading = len(shape) - len(others)
    draws = math.prod(shape[:leading])
    _check_enough(draws, categories)
    if shape[leading:] != tuple(others):
        raise ShapeError(f"Without replacement, {shape} must end in exactly {tuple(others)}.")
    ranking = jnp.argsort(-(draw(key, logits.shape, logits.dtype) + logits), axis)
    return jnp.moveaxis(ranking, axis, 0)[:draws].reshape(shape).astype(np.int32)


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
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
        order = jnp.argsort(bits(subkey, deck.shape, np.uint32), axis)
        deck = jnp.take_along_axis(deck, order, axis)
    return deck


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
    mode: str | None = None,
) -> Array:
    """Draw slices of `a` along `axis`, or numbers below `a` if it is an integer.

    `shape` takes the place of that axis, and `p` holds a weight for each slice. ValueError means
    that there are too few slices with a weight above 0, or the wrong number of weights.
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
    p = widened(as_float(p))
    if p.shape != (size,):
        raise ShapeError(f"p needs one weight for each of {size} choices, but is {p.type}.")
    if not replace:
        drawn = categorical(key, jnp.log(p), shape=shape, replace=False, mode=mode).astype(int)
    else:
        totals = _blocked_cumsum(p / scale_of(p))
        found = _first_to_reach(totals, totals[-1] * (1 - fractions(key, shape, p.dtype)))
        # Rounding can raise the total at a weight of 0. That step belongs to the weight before.
        positives = jnp.cumsum(p > 0)
        drawn = _first_to_reach(positives, positives.take(found, mode="clip"))
    message = "`choice` has too few weights above 0 to draw from, or one that is NaN."
    valid = (p.take(drawn) > 0) & ~jnp.isnan(p).any()
    return check(drawn, valid, error=ValueError, message=message)


def _is_rare(p: Array | NDArray[np.floating]) -> Array | NDArray[np.bool_]:
    return (p < _RARE) | (p > 1 - _RARE)


def _deep_gumbel(key: Array, shape: Shape, dtype: DType) -> Array:
    """`gumbel`, with more digits in the upper tail, which is where rare categories win."""
    coarse, fine = fractions(key, (2, *shape), dtype)
    limits = jnp.finfo(dtype)
    rest = 1 - coarse - fine * float(limits.eps)
    usual = jnp.log(jnp.maximum(coarse, float(limits.tiny)))
    return -jnp.log(-jnp.where(rest < _RARE, jnp.log1p(-rest), usual))


def _count(n: ArrayLike) -> int:
    if not hasattr(n, "__index__"):
        raise TypeError(f"Expected an integer or an array with at least one axis, not {n!r}.")
    return operator.index(n)


def _check_enough(draws: int, size: int) -> None:
    if draws > size:
        raise ValueError(f"Can't draw {draws} different ones from {size}. Use `replace=True`.")


def _range_within(
    dtype: DType, first: int | Array, stop: int | Array
) -> tuple[Array, Array, Array]:
    """Return the numbers of `dtype` nearest to the bounds, and whether `stop` is out of reach."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (
        jnp.asarray(min(max(x, least), most), dtype)
        if isinstance(x, int)
        else jnp.clip(x, least, most).astype(dtype)
        for x in (first, stop)
    )
    if not (isinstance(first, int) and least <= first <= most):
        outside = jnp.asarray((first > most) | ((first < least) & (stop <= least)))
        message = f"No {dtype} lies between `minval` and `maxval`. Draw another dtype."
        low = check(
            jnp.broadcast_to(low, outside.shape), ~outside, error=OverflowError, message=message
        )
    return low, high, jnp.asarray(stop > most)


def _integer_bound(bound: ArrayLike) -> int | Array:
    if isinstance(bound, int):
        return bound
    array = as_full_width(bound)
    return array if array.dtype.kind in "iu" else to_dtype(array, np.dtype(np.int64))


def _below(key: Array, shape: Shape, span: Array) -> Array:
    """Draw from [0, span) by multiplying the span with a fraction of two words."""
    first, second = bits(key, (2, *shape), span.dtype)
    spill = first * span
    return _high_word(first, span) + (spill + _high_word(second, span) < spill)


def _high_word(a: Array, b: Array) -> Array:
    """Return the half of the product of two words that `a * b` drops."""
    half = 4 * a.itemsize
    mask = 2**half - 1
    a1, a0, b1, b0 = a >> half, a & mask, b >> half, b & mask
    middle = a1 * b0 + (a0 * b0 >> half)
    high: Array = a1 * b1 + (middle >> half) + (a0 * b1 + (middle & mask) >> half)
    return high


def _blocked_cumsum(p: Array, block: int = 16) -> Array:
    """`cumsum` in blocks, as JAX adds it up. In one long run, small weights would round away."""
    if len(p) <= block:
        return jnp.cumsum(p)
    padded = jnp.concatenate([p, jnp.zeros(-len(p) % block, p.dtype)])
    within = jnp.cumsum(padded.reshape(-1, block), 1)
    before = jnp.concatenate([jnp.zeros(1, p.dtype), _blocked_cumsum(within[:, -1])[:-1]])
    return (within + before[:, None]).ravel()[: len(p)]


def _first_to_reach(totals: Array, targets: Array) -> Array:
    """Find by bisection the index of the first total that is at least each target."""
    low, high = jnp.zeros(targets.shape, int), jnp.full(targets.shape, len(totals), int)
    for _ in range(len(totals).bit_length()):
        middle = low + (high - low) // 2
        short = totals[middle] < targets
        low, high = jnp.where(short, middle, low), jnp.where(short, high, middle)
    return high
