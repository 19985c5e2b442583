"""Kernels that are wrong in the ways that real ones have been.

A fault is an operation's name and a kernel for it, which is right except in one respect.
"""

import functools

import numpy as np
from scipy import special

import refnn
from refnn import backends
from refnn.backends.reference.windows import offsets
from refnn.conformance.operations.bias import LONG_SUMS
from refnn.conformance.operations.bounds import truth
from refnn.conformance.operations.checks import download, upload
from refnn.conformance.operations.entries import ENTRIES
from refnn.conformance.operations.errors import CONTRACTION
from refnn.conformance.operations.samples import draw, dtypes
from refnn.core.dtypes import is_float
from refnn.ops import catalog
from refnn.ops.windows import positions

OPS = catalog()
REFERENCE = backends.get("reference")
FAULTS = {}


def right(name, *args, **params):
    """A list of the right results."""
    with refnn.use_backend(REFERENCE):
        return download(OPS[name].results(*upload(args, REFERENCE), **params), REFERENCE)


def usual(name):
    return draw(name, dtypes(name)[0], "ordinary", np.random.default_rng(0))[0]


def fault(*names, dtype=None):
    """Register `function(name, *args, **params)` as a kernel of each of these operations.

    With a `dtype`, it stands in only where some argument has that dtype, so that it can't be caught
    for anything but what it was written to get wrong.
    """

    def register(function):
        for name in names:

            @np.errstate(all="ignore")
            def kernel(*args, name=name, **params):
                applies = dtype is None or any(x.dtype.name == dtype for x in args)
                results = (function if applies else right)(name, *args, **params)
                results = results if isinstance(results, list) else [results]
                return tuple(results) if len(results) > 1 else results[0]

            words = [name, dtype, function.__name__.replace("_", " ")]
            FAULTS[" ".join(filter(None, words))] = name, kernel
        return function

    return register


def like(x, value):
    return np.asarray(value).astype(x.dtype)


def floats_as(dtype, args):
    return [x.astype(dtype) if is_float(x.dtype) else x for x in args]


# Faults that any kernel may have.

WITH_ARGUMENTS = [name for name in OPS if usual(name).args]
ON_FLOATS = [name for name in WITH_ARGUMENTS if "float32" in dtypes(name)]
TO_FLOATS = [name for name in ON_FLOATS if is_float(truth(*usual(name))[0].value.dtype)]
PRIMITIVES_TO_FLOATS = [name for name in TO_FLOATS if not OPS[name].definition]
CONTRACTIONS = {name for name, entry in ENTRIES.items() if entry.bound == CONTRACTION}
ROUNDING = {name for name, entry in ENTRIES.items() if entry.bound.rounds}
ROUNDING = sorted(ROUNDING - {"cast", "floor_divide", "orthonormalize", "remainder"})


@fault(*TO_FLOATS, dtype="float32")
@fault(*TO_FLOATS, dtype="float64")
def is_a_thousandth_off(name, *args, **params):
    first, *others = right(name, *args, **params)
    return [like(first, first * 1.001), *others]


@fault(*OPS)
def gets_the_last_of_many_elements_wrong(name, *args, **params):
    first, *others = right(name, *args, **params)
    if max(x.size for x in [first, *args]) > 2000 and first.size:
        first = first.copy()
        first.flat[-1] = not first.flat[-1]
    return [first, *others]


@fault(*(name for name in PRIMITIVES_TO_FLOATS if name != "orthonormalize"), dtype="float32")
@fault("relu", "gelu", "softmax", "batch_norm", "layer_norm", "dropout", dtype="float32")
@fault("softmax_cross_entropy", "attention", "adam_update", dtype="float32")
def loses_a_nan(name, *args, **params):
    first, *others = right(name, *args, **params)
    return [like(first, np.where(first != first, 0, first)), *others]


@fault(*TO_FLOATS, dtype="bfloat16")
def returns_its_working_dtype(name, *args, **params):
    return floats_as(np.float32, right(name, *args, **params))


@fault(*WITH_ARGUMENTS)
def uses_its_last_argument_as_scratch(name, *args, **params):
    results = [x.copy() for x in right(name, *args, **params)]
    if args[-1].size and args[-1].flags.writeable:
        args[-1].flat[-1] = not args[-1].flat[-1]
    return results


@fault(*(name for name in WITH_ARGUMENTS if name != "broadcast"))
def takes_memory_order_for_row_order(name, *args, **params):
    dense = [x.ravel("F").reshape(x.shape) if x.flags.f_contiguous else x for x in args]
    return right(name, *dense, **params)


@fault(*sorted({*TO_FLOATS} - {"bitcast", "cast", "nextafter"}), dtype="float64")
def computes_in_float32(name, *args, **params):
    results = right(name, *floats_as(np.float32, args), **params)
    return [like(x, y) for x, y in zip(right(name, *args, **params), results)]


@fault(*ROUNDING, dtype="bfloat16")
def truncates_its_result(name, *args, **params):
    (wide,) = right(name, *floats_as(np.float32, args), **params)
    return like(args[0], np.where(wide != wide, wide, chopped(wide, 16)))


def chopped(x, bits):
    """float32 numbers with their last bits cleared."""
    return (np.asarray(x).view(np.uint32) >> bits << bits).view(np.float32)


@fault(*LONG_SUMS, dtype="float32")
def drifts_as_a_total_that_rounds_toward_zero_does(name, *args, **params):
    # Each addition then loses about a sixth of an epsilon of the whole, well within OP-14.
    (terms,) = right(name, *[np.ones_like(x) if is_float(x.dtype) else x for x in args], **params)
    (total,) = right(name, *args, **params)
    return like(total, total * np.where(terms > 500, 1 - terms * 2.0**-23 / 6, 1))


@fault(*sorted(CONTRACTIONS), dtype="float32")
def rounds_its_factors_to_tf32(name, *args, **params):
    return right(name, *[x.astype(np.float16).astype(x.dtype) for x in args], **params)


@fault("add", "subtract", "multiply", "sum", "cumsum", "matmul", "less", "maximum", dtype="int64")
def goes_through_float64(name, *args, **params):
    (result,) = right(name, *[x.astype(np.float64) for x in args], **params)
    return result if result.dtype == bool else like(args[0], result)


@fault("less", "less_equal", "maximum", "max", "argmax", "argsort", "floor_divide", dtype="uint32")
@fault("right_shift", "abs", "sign", "relu", "max_pool", dtype="uint32")
def takes_unsigned_for_signed(name, *args, **params):
    (result,) = right(name, *[x.view(np.int32) for x in args], **params)
    return like(right(name, *args, **params)[0], result)


@fault("add", "multiply", "sqrt", "cast", "sum", "max", dtype="float16")
def flushes_subnormal_arguments(name, *args, **params):
    return right(name, *[like(x, np.where(abs(x) < 2**-14, x * 0, x)) for x in args], **params)


# Sums.


@fault("sum", dtype="float16")
@fault("sum", dtype="bfloat16")
def accumulates_in_16_bits(name, x, axes, keepdims):
    return np.add.reduce(x, axes, x.dtype, keepdims=keepdims)


@fault("cumsum", dtype="float16")
def keeps_a_16_bit_total(name, x, axis):
    return np.cumsum(x, axis, x.dtype)


@fault("matmul", dtype="float16")
def adds_blocks_in_16_bits(name, x, y):
    blocks = range(0, max(x.shape[-1], 1), 256)
    return sum(right(name, x[..., i : i + 256], y[..., i : i + 256, :])[0] for i in blocks)


@fault("scatter_add", dtype="float16")
def adds_atomically_in_16_bits(name, x, updates, *indices):
    right(name, x, updates, *indices)
    np.add.at(result := x.copy(), indices, updates)
    return result


@fault("sum_pool", dtype="float16")
def adds_windows_in_16_bits(name, x, window, strides):
    places = positions(x.shape, window, strides)
    return functools.reduce(np.add, [x[at] for _, at in offsets(window, places, strides)])


@fault("sum", dtype="float32")
def drops_the_last_term_of_a_long_row(name, x, axes, keepdims):
    long = axes == (x.ndim - 1,) and x.shape[-1] > 1000
    return right(name, x[..., :-1] if long else x, axes=axes, keepdims=keepdims)


@fault("sum", "max", "min")
def takes_no_axes_for_all(name, x, axes, keepdims):
    return right(name, x, axes=axes or tuple(range(x.ndim)), keepdims=keepdims)


@fault("matmul", dtype="float32")
def skips_zeros(name, x, y):
    if x.size * y.size > 10**4:
        return right(name, x, y)
    x, y = x[..., :, :, None], y[..., None, :, :]
    return np.where(x == 0, 0, x * y).sum(-2)


# Elementwise functions.


def formula(name, what, function, dtype="float32"):
    wrong = lambda name, *args, **params: like(right(name, *args, **params)[0], function(*args))
    wrong.__name__ = what
    fault(name, dtype=dtype)(wrong)


formula("sign", "is 1 at 0", lambda x: np.where(x == 0, 1, np.sign(x)))
formula("negative", "loses a negative zero", lambda x: 0 - x)
formula("abs", "keeps a negative zero", lambda x: np.where(x < 0, -x, x))
formula("maximum", "ignores a NaN", np.fmax)
formula("minimum", "ignores a NaN on the left", lambda x, y: np.where(x < y, x, y))
formula("less_equal", "is not greater", lambda x, y: ~(x > y))
formula("not_equal", "is less or greater", lambda x, y: (x < y) | (x > y))
formula("equal", "compares bits", lambda x, y: x.view(np.int32) == y.view(np.int32))
formula("round", "takes halves up", lambda x: np.where(x % 1 == 0.5, x + 0.5, np.rint(x)))
formula("divide", "multiplies by a reciprocal", lambda x, y: x * (1 / y))
formula("expm1", "subtracts 1", lambda x: np.exp(np.float64(x)) - 1)
formula("log1p", "adds 1", lambda x: np.log(1 + np.float64(x)))
formula("tanh", "overflows", lambda x: (e := np.expm1(2 * np.float64(x))) / (e + 2))
formula("sigmoid", "overflows", lambda x: (e := np.exp(np.float64(x))) / (1 + e))
formula("sigmoid", "cancels", lambda x: (1 + np.tanh(np.float64(x) / 2)) / 2)
formula("sin", "reduces in float64", lambda x: np.sin(np.fmod(np.float64(x), 2 * np.pi)))
formula("exp", "clamps at 88", lambda x: np.exp(np.where(x < 88.72, np.minimum(x, 88), x)))
formula("exp", "gives up below -80", lambda x: np.where(x < -80, 0, np.exp(x)))
formula("erf", "is 1 from 3.4 up", lambda x: np.where(abs(x) > 3.4, np.sign(x), special.erf(x)))
formula("log", "cancels near 1", lambda x: np.log(np.float64(x)) + np.where(x == 1, 0, 1e-9))
formula("power", "goes through log", lambda x, y: np.where(x < 0, np.nan, np.power(x, y)))
formula("arctan2", "ignores the sign of zero", lambda y, x: np.arctan2(y + np.float32(0), x))
formula("where", "multiplies by the mask", lambda c, x, y: c * x + ~c * y)
formula("relu", "multiplies by the mask", lambda x: x * (x > 0))
formula("remainder", "has the sign of x", np.fmod, "int32")
formula("left_shift", "masks its count", lambda x, n: x << (n & 31), "int32")
formula("right_shift", "is logical", lambda x, n: x.view(np.uint32) >> n.view(np.uint32), "int32")
formula("add", "saturates", lambda x, y: np.clip(x.astype(int) + y, -128, 127), "int8")
formula("softmax", "has no shift", lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True))
formula("gelu", "is the exact one", lambda x: x * special.ndtr(x))


@fault("floor", dtype="float32")
def goes_through_int32(name, x):
    return like(x, np.where(np.isfinite(x), np.copysign(np.floor(x).astype(np.int32), x), x))


@fault("erfinv", dtype="float32")
def is_rough_in_the_tails(name, x):
    return like(x, special.erfinv(x) * np.where(abs(x) > 0.997, 1.001, 1))


@fault("floor_divide", dtype="int32")
def rounds_toward_zero(name, x, y):
    return right(name, x - np.fmod(x, y), y)


@fault("softmax", dtype="float32")
def shifts_every_row_alike(name, x):
    powers = np.exp(x - np.max(x, initial=-np.inf, where=np.isfinite(x)))
    return powers / powers.sum(-1, keepdims=True)


@fault("cast", dtype="float32")
def wraps_around(name, x, dtype):
    return x.astype(dtype)


@fault("cast", dtype="float32")
def truncates_to_bfloat16(name, x, dtype):
    cut = np.where(x == x, chopped(x, 16), x)
    return right(name, cut if dtype.name == "bfloat16" else x, dtype=dtype)


@fault("cast", dtype="float32")
def takes_ties_away_from_zero(name, x, dtype):
    nudged = np.where((x != 0) & (abs(x) < 1e38), np.nextafter(x, 2 * x), x)
    return right(name, nudged if dtype.itemsize == 2 and is_float(dtype) else x, dtype=dtype)


@fault("cast", dtype="float64")
def rounds_twice_on_the_way_to_float16(name, x, dtype):
    return right(name, x.astype(np.float32) if dtype == np.float16 else x, dtype=dtype)


@fault("cast", dtype="int64")
def rounds_twice_on_the_way_to_float32(name, x, dtype):
    return right(name, x.astype(np.float64) if dtype == np.float32 else x, dtype=dtype)


@fault("cast", dtype="int32")
def takes_the_low_byte_for_a_bool(name, x, dtype):
    return right(name, x.astype(np.uint8) if dtype.kind == "b" else x, dtype=dtype)


@fault("abs")
def makes_a_scalar_a_vector(name, x):
    return np.atleast_1d(*right(name, x))


@fault("abs", dtype="float32")
def returns_the_buffer_of_its_last_call(name, x, buffers={}):  # noqa: B006
    return np.abs(x, out=buffers.setdefault(x.shape, np.empty(x.shape, x.dtype)))


# Order, indices and windows.


@fault("argmax", "argmin")
def takes_the_last_of_a_tie(name, x, axis, dtype):
    return dtype.type(x.shape[axis] - 1) - right(name, np.flip(x, axis), axis=axis, dtype=dtype)[0]


@fault("argmax", "argsort", dtype="float32")
def takes_nan_for_the_least(name, x, **params):
    return right(name, like(x, np.where(x != x, -np.inf, x)), **params)


@fault("argsort", dtype="int32")
def is_stable_only_on_short_rows(name, x, dtype):
    if x.shape[-1] <= 16:
        return right(name, x, dtype=dtype)
    return dtype.type(x.shape[-1] - 1) - right(name, x[..., ::-1], dtype=dtype)[0]


@fault("argsort", dtype="float32")
def puts_negative_zero_first(name, x, dtype):
    return np.lexsort((~(np.signbit(x) & (x == 0)), x)).astype(dtype)


@fault("max", dtype="float32")
def starts_from_the_least_finite_number(name, x, **params):
    return np.maximum(*right(name, x, **params), np.finfo(x.dtype).min)


@fault("max_pool", dtype="int32")
def starts_from_zero(name, x, **params):
    return np.maximum(*right(name, x, **params), 0)


@fault("gather")
def wraps_an_index_out_of_range(name, x, *indices):
    return right(name, x, *[i.astype(np.int64) % n for i, n in zip(indices, x.shape)])


@fault("gather")
def narrows_its_indices(name, x, *indices):
    return right(name, x, *[i.astype(np.int32) for i in indices])


@fault("scatter_add", dtype="int32")
def loses_a_duplicate(name, x, updates, *indices):
    if updates.dtype != np.int32:
        return right(name, x, updates, *indices)
    (result := x.copy())[indices] += updates
    return result


@fault("scatter_set")
def lets_the_first_update_win(name, x, updates, *indices):
    indices = np.broadcast_arrays(*indices)
    return right(name, x, np.flip(updates, range(indices[0].ndim)), *map(np.flip, indices))


@fault("conv")
def flips_its_kernel(name, x, w, **params):
    return right(name, x, np.flip(w, range(w.ndim - 2)), **params)


@fault("max_pool_grad", dtype="float32")
def gives_every_tie_the_gradient(name, g, x, y, window, strides):
    result = np.zeros_like(x)
    for _, at in offsets(window, y.shape, strides):
        result[at] += np.where(x[at] == y, g, 0)
    return result


@fault("max_pool_grad", dtype="float32")
def multiplies_infinity_by_zero(name, g, x, y, window, strides):
    result, free = np.zeros_like(x), np.ones(y.shape, bool)
    for _, at in offsets(window, y.shape, strides):
        result[at] += g * (free & (x[at] == y))
        free &= x[at] != y
    return result


@fault("orthonormalize", dtype="float32")
def leaves_the_signs_to_lapack(name, x):
    return np.linalg.qr(x).Q


@fault("threefry")
def has_a_16_bit_counter(name, key, counter):
    return right(name, key, counter & np.uint32(0xFFFF))


@fault("pack_bits")
def packs_from_the_top_bit(name, x):
    return np.packbits(x, axis=-1)


@fault("xnor_matmul")
def counts_in_8_bits(name, x, w, size, columns):
    return size - (size - right(name, x, w, size=size, columns=columns)[0]) % 512


# Fused composites.


@fault("batch_norm", "layer_norm", dtype="float32")
def subtracts_squares(name, x, scale, offset, eps):
    y, mean, variance = right(name, x, scale, offset, eps=eps)
    wide, axis = x.astype(mean.dtype), int(name == "layer_norm")
    return [y, mean, (wide * wide).mean(axis) - mean * mean if x.size else variance]


@fault("batch_norm", "layer_norm", "batch_norm_grad", "layer_norm_grad")
def has_its_own_epsilon(name, *args, eps):
    return right(name, *args, eps=1e-5)


@fault("softmax_cross_entropy", dtype="float32")
def takes_the_log_of_the_probability(name, logits, labels):
    losses, p = right(name, logits, labels)
    return [np.where(p[np.arange(len(p)), labels] == 0, np.inf, losses), p]


@fault("adam_update")
def ignores_eps_root(name, *args, eps_root, **params):
    return right(name, *args, eps_root=0.0, **params)


@fault("attention", dtype="float32")
def adds_its_mask(name, q, k, v, mask, scale):
    y, weights = right(name, q, k, v, mask, scale=scale)
    poisoned = np.isnan(q @ k.swapaxes(2, 3)).any(-1, keepdims=True)
    return [np.where(poisoned, np.nan, y), np.where(poisoned, np.nan, weights)]


@fault("attention")
def has_its_own_scale(name, q, *others, scale):
    return right(name, q, *others, scale=max(q.shape[-1], 1) ** -0.5)


@fault("attention_grad", dtype="float32")
def forgets_the_mask(name, g, q, k, v, mask, y, weights, scale):
    if q.dtype != np.float32:
        return right(name, g, q, k, v, mask, y, weights, scale=scale)
    slopes = g @ v.swapaxes(2, 3)
    logits = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) * np.float32(scale)
    return [logits @ k, logits.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ g]


@fault("relu_grad", dtype="float32")
def has_a_slope_at_zero(name, g, x, y):
    return np.where(x < 0, 0, g)


@fault("dropout")
def rounds_its_threshold_down(name, x, key, rate):
    y, _ = right(name, x, key, rate=rate)
    return [y, right(name, x, key, rate=1 - (1 - rate) // 2**-23 * 2**-23)[1]]
