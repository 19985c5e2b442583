"""A quantized variable stores floats, and reads as a few bits' worth of them.

One step of training is far too small to move a weight from -1 to +1. So steps add up in a latent
value, which is quantized at each read, and the gradient comes back through the quantizer.
"""

from contextlib import AbstractContextManager
from typing import Self

from refnn.core.array import Array
from refnn.core.scope import Scope
from refnn.formats.quantizer import (
    Quantize,
    check_kernel_quantizer,
    check_precision,
    check_quantizer,
    precision_of,
)
from refnn.formats.reading import quantize
from refnn.variables.variable import Variable
from refnn.variables.view import View

_quantizing = Scope("quantized", False, under_jit="key")


def quantized_scope(quantize: bool) -> AbstractContextManager[bool]:
    """Within a `with` block, make quantized variables read as quantized, or as latent if false."""
    return _quantizing.set(bool(quantize))


def should_quantize() -> bool:
    """Return whether `quantized_scope(True)` is in force. In a new thread it isn't."""
    return _quantizing.get()


class QuantizedVariable(View):
    """Reads as `quantizer(latent)` inside `quantized_scope(True)`; writes go to the latent value.

    `quantizer` is any function from an array to one of the same shape. `precision` is the number
    of bits that it leaves, and by default the quantizer's own. Raises ValueError if one isn't that.

    >>> from refnn import numpy as jnp
    >>> w = QuantizedVariable.from_variable(Variable([0.25, -2.5]), jnp.sign, precision=1)
    >>> with quantized_scope(True):
    ...     w.value(), w.latent_variable.value()
    (Array([ 1., -1.], dtype=float32), Array([ 0.25, -2.5 ], dtype=float32))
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
        check_kernel_quantizer(quantizer)
        self.quantizer = quantizer
        self.precision = precision

    @classmethod
    def from_variable(
        cls, variable: Variable, quantizer: Quantize | None = None, precision: int | None = None
    ) -> Self:
        """The same as `QuantizedVariable(variable, quantizer, precision)`."""
        return cls(variable, quantizer, precision)

    @property
    def latent_variable(self) -> Variable:
        """The variable that this one wraps."""
        return self._variable

    @property
    def initial_value(self) -> Array:  # type: ignore[override]
        """What the variable started as, read like its present value."""
        return self.on_read(self._variable.initial_value)

    def on_read(self, value: Array) -> Array:
        if self.quantizer is None or not should_quantize():
            return value
        return quantize(self.quantizer, value)

    def exported(self) -> Array:
        """`numpy()` is quantized like any read, though an autocast view below skips its cast."""
        return self.on_read(self._variable.exported())

    def _dtypes(self) -> str:
        words = [super()._dtypes()]
        if self.quantizer is not None:
            name = getattr(self.quantizer, "__name__", type(self.quantizer).__name__)
            words.append(f"quantizer={name}")
        if self.precision is not None:
            words.append(f"precision={self.precision}")
        return " ".join(words)

    def __repr__(self) -> str:
        text = Variable.__repr__(self).replace(", numpy=", " numpy=")
        kind = "DistributedVariable" if self.innermost.distributed else "Variable"
        return text.replace("Variable", kind, 1)
