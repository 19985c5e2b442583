"""`jit` for a layer that holds its weights."""

from functools import cached_property

from refnn.compiler.jit import jit
from refnn.core.array import Array
from refnn.core.typing import Function, PyTree
from refnn.stack import machine
from refnn.stack.base import Pair
from refnn.stack.bindings import store
from refnn.stack.control import Wrapper
from refnn.stack.loops import boxed


class Accelerate(Wrapper):
    """Run a layer under `jit`. Its weights and state are that layer's, so either may be set.

    It runs on one device: more `n_devices` raise ValueError.

    >>> from refnn import stack as tl
    >>> Accelerate(tl.Add())((1, 2)).item()
    3
    """

    _refuses_surplus = False

    def __init__(self, layer: PyTree, n_devices: int | None = None) -> None:
        if n_devices not in (None, 1):
            raise ValueError(
                f"Accelerate runs on one device, not {n_devices}. For more, see `refnn.distribute`."
            )
        super().__init__(layer)

    def _wrap(self, layer: machine.Layer) -> machine.Layer:
        return boxed(layer)

    @cached_property
    def _jitted(self) -> Function:
        return jit(self.sublayer.pure_fn)

    def init(
        self, input_signature: PyTree, rng: Array | None = None, use_cache: bool = False
    ) -> Pair:
        """Initialize the layer inside."""
        return self.sublayer.init(input_signature, rng, use_cache)

    def pure_fn(
        self, x: PyTree, weights: PyTree, state: PyTree, rng: Array | None, use_cache: bool = False
    ) -> Pair:
        """The `pure_fn` of the layer inside, compiled."""
        outputs, state = self._jitted(x, weights, state, self.rng if rng is None else rng)
        if use_cache:
            store(self.sublayer, weights=weights, state=state)
        return outputs, state

    def __call__(
        self, x: PyTree, weights: PyTree = None, state: PyTree = None, rng: Array | None = None
    ) -> PyTree:
        weights = self.weights if weights is None else weights
        outputs, state = self.pure_fn(x, weights, self.state if state is None else state, rng)
        store(self.sublayer, state=state)
        return outputs

    def replicate_weights(self, weights: PyTree) -> None:
        """Set the weights."""
        self.weights = weights

    def replicate_state(self, state: PyTree) -> None:
        """Set the state."""
        self.state = state

    def _get_part(self, part: str) -> PyTree:
        return getattr(self.sublayer, part)

    def _set_part(self, part: str, value: PyTree) -> None:
        setattr(self.sublayer, part, value)

    def __getstate__(self) -> tuple[PyTree, ...]:
        vars(self).pop("_jitted", None)  # a copy compiles for itself
        return super().__getstate__()
