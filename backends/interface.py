"""What a backend is: a place to keep buffers, and kernels that compute on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Buffer = Any
Shape = tuple[int, ...]
Kernel = Callable[..., Any]
Executable = Callable[..., Sequence[Buffer]]


class BackendUnavailableError(RuntimeError):
    """A backend exists but can't run on this machine. The message says what it needs."""


class Step(NamedTuple):
    """One call of a kernel. Values are named by number."""

    op: str
    kernel: Kernel
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Listing(NamedTuple):
    """A straight-line program, as plain data."""

    inputs: tuple[int, ...]
    constants: Mapping[int, Buffer]
    steps: Sequence[Step]
    outputs: tuple[int, ...]
    shapes: Sequence[Shape]  # of each value, by number
    dtypes: Sequence[np.dtype[Any]]


def last_uses(steps: Sequence[Any], outputs: Iterable[int]) -> list[set[int]]:
    """List, for each step, those of its `inputs` and `outputs` that nothing needs after it."""
    wanted, dying = set(outputs), []
    for step in reversed(steps):
        dying.append({*step.inputs, *step.outputs} - wanted)
        wanted.update(step.inputs)
    return dying[::-1]


def needed(steps: Sequence[Any], outputs: Iterable[int]) -> list[Any]:
    """List the steps that these outputs depend on."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def pruned(listing: Listing) -> Listing:
    """Drop the steps and constants that no output depends on."""
    steps = needed(listing.steps, listing.outputs)
    read = {*listing.outputs, *(i for step in steps for i in step.inputs)}
    constants = {i: buffer for i, buffer in listing.constants.items() if i in read}
    return listing._replace(constants=constants, steps=steps)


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

    def compile(self, listing: Listing) -> Executable:
        """Return a function from the listing's input buffers to its output buffers."""
        schedule = list(zip(listing.steps, last_uses(listing.steps, listing.outputs)))

        def run(*inputs: Buffer) -> list[Buffer]:
            values = {**listing.constants, **dict(zip(listing.inputs, inputs, strict=True))}
            for step, dying in schedule:
                result = step.kernel(*[values[i] for i in step.inputs], **step.params)
                results = (result,) if len(step.outputs) == 1 else result
                values.update(zip(step.outputs, results, strict=True))
                for i in dying:
                    del values[i]
            return [values[i] for i in listing.outputs]

        return run

    def synchronize(self, buffer: Buffer) -> None:
        """Wait until the buffer has been computed."""

    def to_dlpack(self, buffer: Buffer) -> Any:
        """Return an object with the DLPack methods that shares the buffer's memory if it can."""
        # Consumers refuse negative strides and, in DLPack's first version, read-only memory.
        return np.require(self.to_host(buffer), requirements=["C", "W"])

    def describe(self) -> str:
        """Say in a line what this backend is, for `refnn info`."""
        return (type(self).__doc__ or "").strip().partition("\n")[0]

    def __repr__(self) -> str:
        return f"<backend {getattr(self, 'name', type(self).__name__)!r}>"
