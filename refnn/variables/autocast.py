"""An autocast variable stores float32 and reads as 16 bits.

Computing in 16 bits is fast, but a small update to a 16-bit weight rounds away. So the cast is
made at each read, and the gradient comes back through it in the stored dtype.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from refnn.core.array import Array
from refnn.core.dtypes import DType, as_dtype, is_float
from refnn.core.scope import Scope
from refnn.variables.variable import Variable
from refnn.variables.view import View


class Cast(NamedTuple):
    """The dtype to read as, and whether `.dtype` says so."""

    dtype: DType
    reported: bool


_cast: Scope[Cast | None] = Scope("autocast", None, under_jit="key")


class AutoCastVariable(View):
    """Reads in the dtype of `enable_auto_cast_variables`. Writes take the stored `true_dtype`."""

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        if not is_float(self.true_dtype):
            raise ValueError(
                f"To be autocast, a variable must be a floating point one, but {self.name!r} "
                f"stores {self.true_dtype}. Use it as it is."
            )

    def on_read(self, value: Array) -> Array:
        cast = _cast.get()
        return value.astype(cast.dtype) if cast else value

    @property
    def dtype(self) -> DType:
        cast = _cast.get()
        return cast.dtype if cast and cast.reported else self._variable.dtype

    def exported(self) -> Array:
        """`numpy()` skips the cast, so that weights copied out inside a scope lose nothing."""
        return self._variable.exported()

    def _dtypes(self) -> str:
        return f"dtype={self.dtype} true_dtype={self.true_dtype}"


def create_autocast_variable(variable: Variable) -> AutoCastVariable:
    """Return an autocast view of `variable`. ValueError unless it is a Variable of floats."""
    return AutoCastVariable(variable)


def enable_auto_cast_variables(
    dtype: Any, report_cast_dtype: bool = True
) -> AbstractContextManager[Any]:
    """Within a `with` block, make autocast variables read as `dtype`.

    None, or a dtype that isn't a float, turns casting off. If `report_cast_dtype` is false, reads
    are cast but `.dtype` stays the stored one.

    >>> x = create_autocast_variable(Variable(1.0001))
    >>> with enable_auto_cast_variables("float16"):
    ...     x.value(), x.numpy()
    (Array(1., dtype=float16), array(1.0001, dtype=float32))
    """
    casts = dtype is not None and is_float(as_dtype(dtype))
    return _cast.set(Cast(as_dtype(dtype), bool(report_cast_dtype)) if casts else None)
