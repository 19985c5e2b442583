"""A quantized variable stores floats, and reads as a few bits' worth of them.

One step of training is far too small to move a weight from -1 to +1. So steps add up in a latent
value, which is quantized at each read. It is a view: a variable that wraps another, passes each
read through `on_read`, and leaves writes alone. The gradient comes back through the quantizer, so
to train, use one that pretends to have a slope, such as `quant.SteSign`; `sign` has none.

>>> from refnn import numpy as jnp
>>> w = QuantizedVariable(Variable(0.25), jnp.sign)
>>> with quantized_scope(True):
...     [float(w.assign_sub(0.1)) for _ in range(3)], round(float(w.latent_variable), 2)
([1.0, 1.0, -1.0], -0.05)
"""

from contextlib import AbstractContextManager

from refnn.core.array import Array
from refnn.core.scope import Scope
from refnn.formats.protocol import (
    Quantize,
    check_kernel_quantizer,
    check_precision,
    check_quantizer,
    precision_of,
)
from refnn.formats.reading import quantize
from refnn.variables.larq import LarqMethods
from refnn.variables.variable import Variable

# A scope is a value that holds for a `with` block. "key" has `jit` compile once for each value.
_quantizing = Scope("quantized", False, under_jit="key")


def quantized_scope(quantize: bool) -> AbstractContextManager[bool]:
    """Within a `with` block, make quantized variables read as quantized, or as latent if false."""
    return _quantizing.set(bool(quantize))


def should_quantize() -> bool:
    """Return whether `quantized_scope(True)` is in force. In a new thread it isn't."""
    return _quantizing.get()


class QuantizedVariable(LarqMethods):  # a `View`, with some accessors
    """Reads as `quantizer(latent)` inside `quantized_scope(True)`; writes go to the latent value.

    `quantizer` is any function from an array to one of the same shape. `precision` is the number
    of bits that it leaves, and by default the quantizer's own. Raises ValueError if one isn't that.
    """

    def __init__(
        self, variable: Variable, quantizer: Quantize | None = None, precision: int | None = None
    ) -> None:
        super().__init__(variable)
        check_quantizer(quantizer)
        if precision is None or (type(precision) is int and precision == 0):
            precision = precision_of(quantizer)
        if precision is not None:
            check_precision("precision", precision)
        check_kernel_quantizer(quantizer)  # warns of one that is unfit for weights
        # Plain assignment on a view would set them on the variable that it wraps.
        vars(self).update(quantizer=quantizer, precision=precision)

    def on_read(self, value: Array) -> Array:
        if self.quantizer is None or not should_quantize():
            return value
        return quantize(self.quantizer, value)  # for an array, just `quantizer(value)`
