"""A quantizer is a step function, and a slope to pretend that it has.

The true derivative of a step function is zero, which would train nothing. So the backward pass
multiplies by a made-up one, the pseudo-gradient.
"""

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import is_float
from refnn.core.typing import ArrayLike
from refnn.ops.elementwise import to_dtype
from refnn.transforms.custom import custom_vjp


class Quantizer:
    """Subclasses give `forward`, `slope` and `precision`, the number of bits in a result.

    Calling one on an array of floats returns the same shape and dtype; other dtypes raise
    TypeError. As a frozen dataclass it compares by value, so `jit` traces once for equal ones.

    >>> import dataclasses
    >>> from refnn import grad, numpy as jnp
    >>> @dataclasses.dataclass(frozen=True)
    ... class Sixteenths(Quantizer):
    ...     precision = 4
    ...     def forward(self, x):
    ...         return jnp.floor(x.clip(0, 15 / 16) * 16) / 16
    ...     def slope(self, x):
    ...         return (0 <= x) & (x <= 1)
    >>> float(Sixteenths()(0.3)), float(grad(Sixteenths())(0.3))
    (0.25, 1.0)
    """

    precision: int | None = None

    def forward(self, x: Array) -> Array:
        """Return the quantized values. They are cast to the dtype of `x`."""
        raise NotImplementedError(f"{type(self).__name__} must define `forward(self, x)`.")

    def slope(self, x: Array) -> Array | float:
        """Return what to multiply the cotangent by. The default passes it straight through."""
        return 1

    @property
    def kernel_warning(self) -> str | None:
        """What to tell someone who puts this quantizer on weights, if that is a mistake."""
        return None

    def __call__(self, inputs: ArrayLike) -> Array:
        outputs: Array = _with_slope(self, as_floats(inputs, type(self).__name__))
        return outputs


def apply_quantizer(quantizer: Quantizer, x: Array) -> Array:
    return to_dtype(quantizer.forward(x), x.dtype)


def _backward(quantizer: Quantizer, x: Array, g: Array) -> tuple[Array]:
    slope = quantizer.slope(x)
    passed = jnp.where(slope == 0, 0, g)  # a slope of 0 stops even an infinite cotangent
    return (to_dtype(passed * slope, x.dtype),)


_with_slope = custom_vjp(apply_quantizer, nondiff_argnums=[0])
_with_slope.defvjp(lambda quantizer, x: (_with_slope(quantizer, x), x), _backward)


def as_floats(x: ArrayLike, user: str) -> Array:
    """Return `x` as an array. TypeError unless it holds floats."""
    array = jnp.asarray(x)
    if not is_float(array.dtype):
        raise TypeError(
            f"{user} takes floats, but got {array.type}. Cast it first: `x.astype('float32')`."
        )
    return array
