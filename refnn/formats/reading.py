"""Views, getters and Quant layers choose when a weight is quantized. How, they leave to this."""

from typing import overload

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.formats.packed import Packed
from refnn.formats.protocol import Quantize, precision_of


@overload
def quantize(quantizer: Quantize, weight: Array) -> Array: ...
@overload
def quantize(quantizer: Quantize, weight: Packed) -> Array | Packed: ...
def quantize(quantizer: Quantize, weight: Array | Packed) -> Array | Packed:
    """Return a weight's quantized values. To a 1-bit quantizer, packed bits are those already."""
    if isinstance(weight, Packed):
        if precision_of(quantizer) == 1:
            return weight
        weight = weight.decode()
    return jnp.asarray(quantizer(weight))
