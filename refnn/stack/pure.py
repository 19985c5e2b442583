"""A function of the inputs as they come, bare or in a tuple, as a layer."""

from collections.abc import Callable

from refnn.core.array import Array
from refnn.core.typing import PyTree
from refnn.stack.base import Layer
from refnn.stack.checks import exactly


class PureLayer(Layer):
    """A layer with no weights or state, which gives its inputs to `forward_fn` as one argument."""

    def __init__(
        self,
        forward_fn: Callable[[PyTree], PyTree],
        n_in: int = 1,
        n_out: int = 1,
        name: str = "PureLayer",
    ) -> None:
        super().__init__(n_in, n_out, name)
        self._forward_fn = forward_fn

    def forward(self, inputs: PyTree, weights: PyTree = ()) -> PyTree:
        """Return `forward_fn(inputs)`. The weights are ignored."""
        if self.n_in != 1:
            exactly(self, inputs)
        outputs = self._forward_fn(inputs)
        return () if isinstance(outputs, list) and not outputs else outputs

    def forward_with_state(
        self, inputs: PyTree, weights: PyTree = (), state: PyTree = (), rng: Array | None = None
    ) -> tuple[PyTree, PyTree]:
        """Return the outputs, and the state as it was."""
        return self.forward(inputs), state
