"""Cores made of other cores: a stack of them, and one that starts afresh on a signal."""

from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.typing import Function, PyTree
from refnn.layers.recurrent import RNNCore


class DeepRNN(RNNCore):
    """Calls each of `layers` on the output of the one before, like `Sequential`.

    A layer is a core, or a function of one argument. The state is a tuple with an entry for each
    core, and one of another length raises ValueError.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     core = hk.DeepRNN([hk.GRU(8), hk.nn.relu, hk.VanillaRNN(4)])
    ...     tree.map(jnp.shape, core.initial_state(2))
    ((2, 8), (2, 4))
    """

    skip_connections = False

    def __init__(self, layers: Sequence[Function], name: str | None = None) -> None:
        super().__init__(name=name)
        self.layers = layers

    def __call__(self, inputs: PyTree, state: PyTree) -> tuple[PyTree, tuple[PyTree, ...]]:
        if len(state) != (count := len(_cores(self.layers))):
            raise ValueError(
                f"The state needs an entry for each of {count} cores, but has {len(state)}. "
                "Start from this core's own `initial_state(batch_size)`."
            )
        x, outputs, states = inputs, list[PyTree](), list[PyTree]()
        for layer in self.layers:
            if self.skip_connections and outputs:
                x = _side_by_side([inputs, x])
            if isinstance(layer, RNNCore):
                x, next_state = layer(x, state[len(states)])
                states.append(next_state)
            else:
                x = layer(x)
            outputs.append(x)
        return _side_by_side(outputs) if self.skip_connections else x, tuple(states)

    def initial_state(self, batch_size: int | None) -> tuple[PyTree, ...]:
        return tuple(core.initial_state(batch_size) for core in _cores(self.layers))


def deep_rnn_with_skip_connections(layers: Sequence[RNNCore], name: str | None = None) -> RNNCore:
    """A `DeepRNN` in which every core sees the inputs, and every core's output is returned.

    Each core after the first gets the inputs and then the output before, joined on the last axis.
    The outputs are joined likewise. Raises ValueError if a layer is not a core.
    """
    if strays := [layer for layer in layers if not isinstance(layer, RNNCore)]:
        raise ValueError(
            f"With skip_connections every layer must be an RNNCore, and {strays[0]!r} is not. "
            "Put it in a `DeepRNN` with the core before it."
        )
    stack = DeepRNN(layers, name="__deep_rnn" if name is None else name)  # Haiku's default name
    stack.skip_connections = True
    return stack


def _cores(layers: Sequence[Function]) -> list[RNNCore]:
    return [layer for layer in layers if isinstance(layer, RNNCore)]


def _side_by_side(trees: Sequence[PyTree]) -> PyTree:
    """Join the trees' leaves on their last axis. Where the first has None, so has the result."""

    def join(*parts: PyTree) -> Array | None:
        return None if parts[0] is None else jnp.concatenate(parts, axis=-1)

    return tree.map(join, *trees, is_leaf=lambda part: part is None)


class ResetCore(RNNCore):
    """Takes `(inputs, should_reset)`, and steps `core` from its initial state where that is true.

    `should_reset` is one array for the whole state, or a tree like the state. Its shape must be
    the start of the state's, usually `[batch]`, or it raises ValueError.

    >>> import refnn as hk
    >>> with hk.new_context(rng=0):
    ...     core = hk.ResetCore(hk.GRU(1, w_h_init=jnp.zeros))
    ...     y, _ = core((jnp.zeros([2, 3]), jnp.array([True, False])), jnp.ones([2, 1]))
    >>> y.tolist()
    [[0.0], [0.5]]
    """

    def __init__(self, core: RNNCore, name: str | None = None) -> None:
        super().__init__(name=name)
        self.core = core

    def __call__(self, inputs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        (x, signals), state = tree.map(jnp.asarray, (inputs, state))
        if isinstance(signal := signals, Array):
            signals = tree.map(lambda _: signal, state)
        # A state has a batch axis if it has the ranks of a batch of one.
        batched = _ranks(state) and _ranks(state) == _ranks(self.initial_state(1))
        fresh = self.initial_state(len(tree.leaves((x, state))[0]) if batched else None)
        return self.core(x, tree.map(_reset, signals, fresh, state))

    def initial_state(self, batch_size: int | None) -> PyTree:
        return self.core.initial_state(batch_size)


def _ranks(state: PyTree) -> list[int]:
    return [jnp.ndim(leaf) for leaf in tree.leaves(state)]


def _reset(signal: Array, fresh: PyTree, old: PyTree) -> Array:
    if not isinstance(old, Array) or old.shape[: signal.ndim] != signal.shape:
        raise ValueError(
            f"`should_reset` has shape {signal.shape}, which doesn't begin the shape of the state, "
            f"{tree.map(jnp.shape, old)}. Give one flag for each row of the batch."
        )
    mask = jnp.expand_dims(signal, tuple(range(signal.ndim, old.ndim)))
    return jnp.where(mask, jnp.asarray(fresh, old.dtype), old)
