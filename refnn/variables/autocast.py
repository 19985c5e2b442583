"""An autocast variable stores float32 and reads as 16 bits.

Computing in 16 bits is fast, but a small update to a 16-bit weight rounds away. So the cast is made
at each read, and the gradient comes back through it in the stored dtype. It is a view: a variable
that wraps another (`_variable`), passes each read through `on_read`, and leaves writes alone.

>>> x = create_autocast_variable(Variable(1.0))
>>> with enable_auto_cast_variables("float16"):
...     x.assign_add(0.0001).value(), x.stored()
(Array(1., dtype=float16), Array(1.0001, dtype=float32))
"""

from contextlib import AbstractContextManager

from refnn.core.array import Array
from refnn.core.dtypes import DType, as_dtype, is_float
from refnn.core.scope import Scope
from refnn.core.typing import DTypeLike
from refnn.variables.variable import Variable
from refnn.variables.view import View

# A scope is a value that holds for a `with` block. This one is the dtype to read as, if any, and
# whether `.dtype` says so. "key" has `jit` compile a function once for each value.
_cast: Scope[tuple[DType | None, bool]] = Scope("autocast", (None, False), under_jit="key")


def enable_auto_cast_variables(
    dtype: DTypeLike | None, report_cast_dtype: bool = True
) -> AbstractContextManager[object]:
    """Within a `with` block, make autocast variables read as `dtype`.

    None, or a dtype that isn't a float, turns casting off. If `report_cast_dtype` is false, reads
    are cast but `.dtype` stays the stored one.
    """
    casts = dtype is not None and is_float(as_dtype(dtype))
    return _cast.set((as_dtype(dtype), bool(report_cast_dtype)) if casts else (None, False))


class AutoCastVariable(View):
    """Reads in the dtype of `enable_auto_cast_variables`. Writes take the stored `true_dtype`."""

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        if not is_float(dtype := self.cells[0].value.dtype):  # what is stored, under any views
            raise ValueError(
                f"To be autocast, a variable must be a floating point one, but {self.name!r} "
                f"stores {dtype}. Use it as it is."
            )

    def on_read(self, value: Array) -> Array:
        dtype, _ = _cast.get()
        return value if dtype is None else value.astype(dtype)

    @property
    def dtype(self) -> DType:
        dtype, reported = _cast.get()
        return dtype if dtype is not None and reported else self._variable.dtype

    def exported(self) -> Array:
        """`numpy()` skips the cast, so that weights copied out inside a scope lose nothing."""
        return self._variable.exported()

    def _details(self) -> str:  # for `repr`
        return f"dtype={self.dtype} true_dtype={self.true_dtype}"


def create_autocast_variable(variable: Variable) -> AutoCastVariable:
    """Return an autocast view of `variable`. ValueError unless it is a Variable of floats."""
    return AutoCastVariable(variable)
