"""The ways out of an Array: to Python's numbers, to NumPy, to other libraries, copies and text.

None of them carries a gradient, so those that could happen unnoticed raise while there is one.
"""

# mypy: disable-error-code="misc"
# (These are Array's methods, and say so, though mypy wants `self` to be of this class.)

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from refnn import tree
from refnn.backends import dlpack
from refnn.backends.dtypes import KEY
from refnn.core.errors import TracedValueError
from refnn.core.interpreter import current
from refnn.core.operators import Operators
from refnn.core.typing import DTypeLike, PyTree

if TYPE_CHECKING:
    from refnn.core.array import Array


class Conversions:
    __slots__ = ()

    def item(self: Array, *index: int) -> Any:
        """Return one element, by default the only one, as a Python number."""
        return self._numbers().item(*index)

    def tolist(self: Array) -> Any:
        """Return the data as nested lists of Python numbers."""
        return self._numbers().tolist()

    def _numbers(self: Array) -> NDArray[Any]:
        """Return the data on the host. It may be the buffer itself, and so is not to hand out."""
        if self.type.dtype is KEY:
            raise TypeError("A typed key is no number. Get its words with `random.key_data(key)`.")
        return self._backend().to_host(self.buffer)

    def _refuse_to_drop_gradient(self: Array, conversion: str) -> None:
        if current().differentiates(self) and not self.traced:
            raise TracedValueError(
                f"Converting this {self.type} to {conversion} would silently drop its gradient. "
                "Compute with `refnn.numpy`, or say that you mean it with `x.numpy()` or "
                "`x.item()`."
            )

    def _scalar(self: Array) -> NDArray[Any]:
        if self.type.shape:
            raise TypeError(f"Only a 0-d array converts to a Python number, not {self.type}.")
        return self._numbers()

    def __array__(
        self: Array, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]:
        self._refuse_to_drop_gradient("NumPy")
        view = self._numbers().view()
        view.flags.writeable = False
        return np.asarray(view, dtype, copy=copy)

    def __float__(self: Array) -> float:
        self._refuse_to_drop_gradient("a float")
        return float(self._scalar())

    def __int__(self: Array) -> int:
        return int(self._scalar())

    def __index__(self: Array) -> int:
        return operator.index(self._scalar())

    def __bool__(self: Array) -> bool:
        if self.size != 1:
            raise ValueError(f"The truth of {self.type} is ambiguous. Use `.any()` or `.all()`.")
        return bool(self._numbers())

    def __dlpack__(self: Array, **options: Any) -> Any:
        self._refuse_to_drop_gradient("DLPack")
        export = self._backend().to_dlpack(self.buffer)
        on_host = export.__dlpack_device__()[0] == dlpack.CPU
        return (dlpack.OnHost(self.numpy) if on_host else export).__dlpack__(**options)

    def __dlpack_device__(self: Array) -> Any:
        return self._backend().to_dlpack(self.buffer).__dlpack_device__()

    def block_until_ready(self: Array) -> Array:
        """Wait until the backend has computed this array, and return it."""
        self._backend().synchronize(self.buffer)
        return self

    def __deepcopy__(self: Array, memo: object = None) -> Array:
        return self  # immutable, and a real copy would be cut off from its gradient

    __copy__ = __deepcopy__

    def __repr__(self: Array) -> str:
        if self.traced:
            return f"Traced<{self.type}>"
        if self.dtype is KEY:
            words = np.stack(np.divmod(self.numpy(), np.uint64(2**32)), axis=-1)
            return f"Array({self.shape}, dtype={KEY}) overlaying:\n{words}"
        suffix = f"dtype={self.dtype}{', weak_type=True' * self.type.weak})"
        if not self.size:
            return f"Array([], shape={self.shape}, {suffix}"
        return f"Array({np.array2string(self.numpy(), separator=', ', prefix='Array(')}, {suffix}"

    def __str__(self: Array) -> str:
        return repr(self) if self.traced or self.dtype is KEY else str(self.numpy())

    def __format__(self: Array, spec: str) -> str:
        return format(self._scalar().item(), spec) if spec else str(self)


def device_get(x: PyTree) -> PyTree:
    """Return the tree `x` with each Array replaced by a NumPy array. Typed keys stay."""

    def fetched(leaf: PyTree) -> PyTree:
        stays = not isinstance(leaf, Operators) or getattr(leaf, "dtype", None) is KEY
        return leaf if stays else np.array(leaf)

    return tree.map(fetched, x)
