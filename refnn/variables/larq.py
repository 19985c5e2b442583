"""Larq's surface of a quantized variable: a few more methods, and how it prints."""

from typing import Self

from refnn.core.array import Array
from refnn.formats.protocol import Quantize
from refnn.variables.static import Static
from refnn.variables.variable import Variable
from refnn.variables.view import View


class LarqMethods(View):
    """What a QuantizedVariable has beyond its idea."""

    quantizer = Static[Quantize | None]()
    precision = Static[int | None]()

    @classmethod
    def from_variable(
        cls, variable: Variable, quantizer: Quantize | None = None, precision: int | None = None
    ) -> Self:
        """The same as `QuantizedVariable(variable, quantizer, precision)`."""
        return cls(variable, quantizer, precision)  # type: ignore[call-arg]

    @property
    def latent_variable(self) -> Variable:
        """The variable that this one wraps."""
        return self._variable

    @property
    def initial_value(self) -> Array:  # type: ignore[override]
        """What the variable started as, read like its present value."""
        return self.on_read(self._variable.initial_value)

    def exported(self) -> Array:
        """`numpy()` is quantized like any read, though an autocast view below skips its cast."""
        return self.on_read(self._variable.exported())

    def _details(self) -> str:
        words = [super()._details()]
        if self.quantizer is not None:
            name = getattr(self.quantizer, "__name__", type(self.quantizer).__name__)
            words.append(f"quantizer={name}")
        if self.precision is not None:
            words.append(f"precision={self.precision}")
        return " ".join(words)

    def __repr__(self) -> str:
        kind = "DistributedVariable" if hasattr(self, "distribute_strategy") else "Variable"
        return self._printed(type(self).__name__.replace("Variable", kind, 1), "")
