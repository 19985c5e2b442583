"""What a backend is: a place to keep buffers, and kernels that compute on them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refnn.backends.dtypes import ArrayType
from refnn.backends.dtypes import Shape as Shape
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

    def to_dlpack(self, buffer: Buffer) -> Any:
        """Return an object with the DLPack methods that shares the buffer's memory if it can."""
        return self.to_host(buffer)

    def describe(self) -> str:
        """Say in a line what this backend is, for `refnn info`."""
        return (type(self).__doc__ or "").strip().partition("\n")[0]

    def __repr__(self) -> str:
        return f"<backend {getattr(self, 'name', type(self).__name__)!r}>"


def check_result(op: str, backend: Backend, buffer: Buffer, promised: ArrayType) -> Buffer:
    """Return what a kernel returned, unless its `shape` or NumPy `dtype` shows it to be wrong."""
    shape, dtype, _ = promised
    if getattr(buffer, "shape", shape) == shape:
        found = getattr(buffer, "dtype", dtype)
        if found is dtype or not isinstance(found, np.dtype) or found == dtype:
            return buffer
    data = backend.to_host(buffer)  # a buffer may be laid out in a way of its own
    if data.shape == shape and data.dtype == dtype:
        return buffer
    raise TypeError(
        f"The kernel for {op!r} on {backend} returned {ArrayType(data.shape, data.dtype)}, but the "
        f"operation's type rule says {promised}. Correct the kernel, or the rule."
    )
