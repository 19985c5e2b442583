"""Where binary inputs meet a packed kernel, the product is taken on the bits.

The primitive multiplies signs. Any other value (a 0 for a -1, or the padding) differs from a sign
by an amount that is known beforehand, so it only adds a correction.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import accumulator
from refnn.formats.packed import Packed
from refnn.lax.convolution import ConvDimensionNumbers, Sliding
from refnn.ops.windows import positions
from refnn.quant.quantizers import ApproxSign, DoReFa, SteHeaviside, SteSign, SwishSign

_DENSE = ConvDimensionNumbers((0, 1), (1, 0), (0, 1))  # a convolution with no spatial axis


def lower_value(quantizer: object) -> int | None:
    """Return -1 or 0 for a quantizer that is known to give only that and +1, and otherwise None."""
    if type(quantizer) is DoReFa and quantizer.k_bit == 1:
        return -1 if quantizer.mode == "weights" else 0
    return {SteSign: -1, ApproxSign: -1, SwishSign: -1, SteHeaviside: 0}.get(type(quantizer))


def xnor_product(x: Array, w: Packed, low: int, sliding: Sliding | None) -> Array:
    """`convolve`, or with no `sliding` `dot`, for an `x` of `low` and +1 and an unscaled `w`."""
    if sliding:
        return sliding.in_layout(_convolve(sliding.channels_last(x), w, low, sliding))
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _convolve(rows, w, low, Sliding.of(rows.shape, w.shape, _DENSE, None, "VALID"))
    return y.reshape(*x.shape[:-1], w.shape[-1])


def _convolve(x: Array, w: Packed, low: int, sliding: Sliding) -> Array:
    wide, groups, fill = accumulator(x.dtype), sliding.groups, sliding.fill
    outputs = w.shape[sliding.layout.rhs_spec[0]]

    def signed_sums(bits: Array) -> Array:
        """The kernel's signs against +1 where `bits` is set and -1 elsewhere."""
        rows = jnp.concatenate([*_offsets(_by_group(bits, groups), sliding)], axis=-1)
        *leading, size = rows.shape
        packed = ops.pack_bits(rows.reshape(groups, math.prod(leading[1:]), size))
        sums = ops.xnor_matmul(packed, w.bits, size=size, columns=outputs // groups)
        return sums.reshape(*leading, outputs // groups).astype(wide)

    bits = sliding.padded(x > 0, False)
    y = signed_sums(bits)
    if low == 0 or sliding.pads:
        # Raising an element from -1 to +1 adds twice its weight. So these sums, for one example,
        # tell what the inside and the border contribute when they hold any one value.
        def marking(inside: bool, border: bool) -> Array:
            return signed_sums(sliding.padded(jnp.full((1, *x.shape[1:]), inside), border))

        least = marking(False, False)
        y = (y - least) * ((1 - low) / 2)
        if low:
            y += (marking(True, False) - least) * (low / 2)
        if fill and sliding.pads:
            y += (marking(False, True) - least) * (fill / 2)

    # A weight of 0 or 1 is (sign + 1) / 2, which brings in each window's total. For signs the
    # total counts for nothing, yet still carries any NaN, which no bit can hold.
    share = x.shape[-1] // groups
    totals = x.astype(wide).reshape(*x.shape[:-1], groups, share).sum(-1)
    totals = functools.reduce(jnp.add, _offsets(sliding.padded(totals, fill * share), sliding))
    totals = _by_group(totals, groups)
    y = (y + totals) / 2 if w.unsigned else y + 0 * totals
    return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], outputs).astype(x.dtype)


def _by_group(x: Array, groups: int) -> Array:
    """[..., G * C] to [G, ..., C]."""
    return jnp.moveaxis(x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups), -2, 0)


def _offsets(x: Array, sliding: Sliding) -> Iterator[Array]:
    """For each offset within the window, yield what all windows of [..., *sizes, C] have there."""
    sizes = x.shape[x.ndim - 1 - len(sliding.window) : -1]
    places = positions(sizes, sliding.window, sliding.strides, sliding.dilation)
    for offset in itertools.product(*map(range, sliding.window)):
        axes = zip(offset, sliding.dilation, places, sliding.strides, strict=True)
        yield x[..., *(slice(o * d, o * d + n * s, s) for o, d, n, s in axes), :]
