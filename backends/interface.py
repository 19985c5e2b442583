"""What a backend is: a place to keep buffers, and kernels that compute on them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from refnn.backends.dlpack import OnHost
from refnn.backends.dtypes import ArrayType
from refnn.backends.dtypes import Shape as Shape
from refnn.backends.dtypes import storage as storage
from refnn.backends.program import Buffer as Buffer
from refnn.backends.program import Kernel as Kernel
from refnn.backends.program import Program

Executable: TypeAlias = Callable[..., Sequence[Buffer]]


class BackendUnavailableError(RuntimeError):
    """A backend exists but can't run on this machine. The message says what it needs."""


class Backend:
    """Subclass this, set `name`, and override what differs from NumPy arrays with no kernels.

    A kernel takes buffers by position and static parameters by keyword. It returns a buffer, or a
    tuple of them if the operation has several results, and never changes its arguments
    or its earlier results.
    """

    name: str
    tf32 = False  # whether its float32 products may cut their factors to TF32, for conformance
    prefers_flash_attention = False  # whether layers should use that operation, and not `attention`

    def from_host(self, array: NDArray[Any]) -> Buffer:
        """Return a buffer that holds `array`. Nobody will change `array`, so it may be kept."""
        return array

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        """Return the buffer's contents. The caller won't change them, so no copy is needed."""
        return np.asarray(buffer)

    def receive(self, buffer: Buffer, source: "Backend") -> Buffer:
        """Return a buffer that holds what another backend's does."""
        return self.from_host(source.to_host(buffer))

    def kernel(self, op: str) -> Kernel | None:
        """Return the kernel for the operation named `op`, or None.

        Without a kernel a composite runs its definition, and a primitive runs on the reference.
        """
        return None

    def is_built_in(self, op: str, kernel: Kernel) -> bool:
        """Say whether this is refnn's own kernel for `op`, whose results `jit` needn't check."""
        return False

    def compile(self, program: Program) -> Executable:
        """Return a function from the program's input buffers to its output buffers."""
        return program

    def synchronize(self, buffer: Buffer) -> None:
        """Wait until the buffer has been computed."""

    def raise_pending(self) -> None:
        """Raise any error that a kernel has yet to report. It is called before variables change."""

    def to_dlpack(self, buffer: Buffer) -> Any:
        """Return an object with the DLPack methods that shares the buffer's memory if it can."""
        return OnHost(lambda: self.to_host(buffer))

    def describe(self) -> str:
        """Say in a line what this backend is, for `refnn info`."""
        return (type(self).__doc__ or "").strip().partition("\n")[0]

    def __repr__(self) -> str:
        return f"<backend {getattr(self, 'name', type(self).__name__)!r}>"


def as_results(op: str, backend: Backend, returned: Buffer, count: int) -> Sequence[Buffer]:
    """List what a kernel returned, unless that is another number of results than `count`."""
    if type(returned) is tuple and len(returned) == count > 1:
        return returned
    several = isinstance(returned, tuple) or (count != 1 and isinstance(returned, list))
    results = returned if several else (returned,)
    if len(results) != count or several == (count == 1):
        found = f"a tuple of {len(results)}" if several else "one result"
        raise _mismatch(op, backend, found, "one, not in a tuple" if count == 1 else count)
    return results


def check_result(op: str, backend: Backend, buffer: Buffer, promised: ArrayType) -> Buffer:
    """Return what a kernel returned, unless its shape or dtype is wrong.

    A buffer that doesn't show them as NumPy's do is fetched, once for each operation and type.
    """
    found_shape, found_dtype = getattr(buffer, "shape", None), getattr(buffer, "dtype", None)
    if found_dtype is promised.dtype and found_shape == promised.shape:
        return buffer
    shape, dtype, _ = promised.stored()
    if isinstance(found_dtype, np.dtype) and (found_shape, found_dtype) == (shape, dtype):
        return buffer
    known = _FETCHED.setdefault(type(backend), set())
    key: Hashable = op, promised, str(found_shape), str(found_dtype)
    if key not in known:
        as_results(op, backend, buffer, 1)
        data = np.asarray(buffer if buffer is None else backend.to_host(buffer))
        if data.shape != shape or data.dtype != dtype:
            raise _mismatch(op, backend, ArrayType(data.shape, data.dtype), promised)
        known.add(key)
    return buffer


_FETCHED: WeakKeyDictionary[type, set[Hashable]] = WeakKeyDictionary()  # and found right


def _mismatch(op: str, backend: Backend, found: object, promised: object) -> TypeError:
    return TypeError(
        f"The kernel for {op!r} on {backend} returned {found}, but the operation's type rule says "
        f"{promised}. Correct the kernel, or the rule."
    )
