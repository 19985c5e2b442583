"""Names for what functions take, so that a signature says it."""

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, Union

import numpy as np
import numpy.typing

if TYPE_CHECKING:
    from refnn.core.operators import Operators
    from refnn.numpy.scalars import ScalarType

# An Array, a variable, NumPy data, a Python number, or nested sequences of those.
ArrayLike: TypeAlias = Union[
    "Operators", np.typing.NDArray[Any], np.generic, bool, int, float, Sequence["ArrayLike"]
]
# One number, such as a rate, which may be traced or held in a variable.
Scalar: TypeAlias = Union["Operators", float]
# Such as "float32", `float`, `refnn.numpy.bfloat16` or a NumPy dtype.
DTypeLike: TypeAlias = Union[str, type, np.dtype[Any], "ScalarType"]
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
# A `lax.Precision`, its name, or a pair of those.
PrecisionLike: TypeAlias = enum.Enum | str | tuple[enum.Enum | str, enum.Enum | str] | None
# Nested containers, as `refnn.tree` describes. Any class may be registered as one, so a type
# checker can't tell.
PyTree: TypeAlias = Any
# A user's function, whose arguments and results refnn only passes on.
Function: TypeAlias = Callable[..., Any]
