"""Quantizing a parameter is only a way of reading it, so a getter can do it to any model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import is_float
from refnn.core.interceptors import Function
from refnn.core.scope import Scope
from refnn.core.watching import announce
from refnn.modules.hook_contexts import GetterContext
from refnn.quant.packed import Packed, is_packed
from refnn.quant.quantizers import get_quantizer
from refnn.variables.quantized import Quantize, check_kernel_quantizer

Where = Callable[[GetterContext], bool]


class BinaryRead(NamedTuple):
    """One read of a parameter through a 1-bit quantizer."""

    full_name: str
    value: Array
    quantizer: Quantize
    transposed: bool


# Where `pack` collects them. A cached program would report none, hence "inline".
BINARY_READS: Scope[list[BinaryRead] | None] = Scope("binary reads", None, under_jit="inline")


def quantize_parameters(quantizer: str | Quantize | None, where: Where | None = None) -> Function:
    """Return a getter, for `custom_getter`, that reads float parameters through `quantizer`.

    `where(context)` picks the parameters; by default all are, biases too. Equal arguments give
    equal getters. A quantizer's name that isn't known raises ValueError.

    >>> import refnn as hk
    >>> binary = quantize_parameters("ste_sign", where=lambda context: context.name == "w")
    >>> with hk.new_context(), hk.custom_getter(binary):
    ...     hk.Linear(1, w_init=hk.initializers.Constant(-0.1))(jnp.ones(3)).tolist()
    [-3.0]
    """
    if where is not None and not callable(where):
        raise TypeError(
            f"`where` is a function such as `lambda context: context.name == 'w'`, not {where!r}."
        )
    quantizer = get_quantizer(quantizer)
    check_kernel_quantizer(quantizer)
    return _QuantizingGetter(quantizer, where)


@dataclasses.dataclass(frozen=True)
class _QuantizingGetter:
    quantizer: Quantize | None
    where: Where | None

    def __call__(self, next_getter: Function, value: Any, context: GetterContext) -> Any:
        if self.where is None or self.where(context):
            value = read_through(self.quantizer, value, context)
        return next_getter(value.unpacked() if isinstance(value, Packed) else value)


def read_through(
    quantizer: Quantize | None, value: Any, context: GetterContext, transposed: bool = False
) -> Any:
    """Return a parameter quantized: an array, or a `Packed` if it was stored so."""
    if quantizer is None:
        return value
    binary = getattr(quantizer, "precision", None) == 1
    if is_packed(value):
        return Packed.read(value) if binary else quantizer(Packed.read(value).unpacked())
    value = jnp.asarray(value)
    if not is_float(value.dtype):
        return value
    reads = BINARY_READS.get()
    if binary and reads is not None:
        # With a stand-in for this read, any use of the parameter that a trace shows is another.
        reads.append(BinaryRead(context.full_name, value, quantizer, transposed))
        return jnp.ones(value.shape, value.dtype)
    return announce(quantizer, "quantizer", quantizer)(value)
