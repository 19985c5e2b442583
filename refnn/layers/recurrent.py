"""A recurrent core is one step of a sequence model: `outputs, state = core(inputs, state)`.

The caller holds that state and hands it back, so it has nothing to do with `get_state`.
"""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike, PyTree
from refnn.initializers import Initializer, VarianceScaling
from refnn.layers.basic import Linear, parameter_dtype
from refnn.layers.convolution import ConvND
from refnn.modules.context import get_parameter
from refnn.modules.module import Module


class RNNCore(abc.ABC, Module):
    """The base of every core. A subclass that lacks either method raises TypeError when built."""

    @abc.abstractmethod
    def __call__(self, inputs: PyTree, prev_state: PyTree) -> tuple[PyTree, PyTree]:
        """Return this step's outputs and the next state. All four may be trees."""

    @abc.abstractmethod
    def initial_state(self, batch_size: int | None) -> PyTree:
        """Return the state before the first step, with no batch axis if `batch_size` is None."""


class IdentityCore(RNNCore):
    """Returns its inputs and its state, which starts as `()`: a model's recurrence turned off."""

    def __call__(self, inputs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        return inputs, state

    def initial_state(self, batch_size: int | None) -> tuple[()]:
        return ()


class VanillaRNN(RNNCore):
    """`h = relu(linear(x) + linear_1(h))`, where `linear_1` has a bias only if `double_bias`.

    From `[batch, input_size]` to `[batch, hidden_size]`, which is both the output and the state.
    """

    def __init__(self, hidden_size: int, double_bias: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self.hidden_size, self.double_bias = hidden_size, double_bias

    def __call__(self, inputs: ArrayLike, prev_state: PyTree) -> tuple[Array, Array]:
        from_input = Linear(self.hidden_size)(inputs)
        from_hidden = Linear(self.hidden_size, with_bias=self.double_bias)(prev_state)
        hidden = nn.relu(from_input + from_hidden)
        return hidden, hidden

    def initial_state(self, batch_size: int | None) -> Array:
        return _zero_state(batch_size, [self.hidden_size])


class LSTMState(NamedTuple):
    """`hidden` is an LSTM's latest output, and `cell` its memory."""

    hidden: Array
    cell: Array


def lstm_step(gates: Array, cell: Array) -> tuple[Array, LSTMState]:
    """The output and next state of any LSTM, given its four gates side by side on the last axis."""
    admit, candidate, keep, reveal = jnp.split(gates, 4, axis=-1)
    # Adding 1 makes an untrained cell keep most of its memory, so gradients reach further back.
    cell = nn.sigmoid(keep + 1) * cell + nn.sigmoid(admit) * jnp.tanh(candidate)
    hidden = nn.sigmoid(reveal) * jnp.tanh(cell)
    return hidden, LSTMState(hidden, cell)


class LSTM(RNNCore):
    """Long short-term memory: one `Linear` on the input and `hidden` gives `lstm_step` its gates.

    From `[batch, input_size]` to `[batch, hidden_size]`. The batch axis may be left out, and any
    other rank raises ValueError.

    >>> import refnn as hk
    >>> with hk.new_context(rng=0):
    ...     core = hk.LSTM(4)
    ...     y, state = core(jnp.ones([2, 3]), core.initial_state(2))
    >>> y.shape, state.cell.shape
    ((2, 4), (2, 4))
    """

    def __init__(self, hidden_size: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self.hidden_size = hidden_size

    def __call__(self, inputs: ArrayLike, prev_state: LSTMState) -> tuple[Array, LSTMState]:
        both = jnp.concatenate([_one_step(inputs), prev_state.hidden], axis=-1)
        return lstm_step(Linear(4 * self.hidden_size)(both), prev_state.cell)

    def initial_state(self, batch_size: int | None) -> LSTMState:
        zeros = _zero_state(batch_size, [self.hidden_size])
        return LSTMState(zeros, zeros)


class GRU(RNNCore):
    """A gated recurrent unit: moves its state towards a candidate, by as much as a gate says.

    From `[batch, input_size]` to `[batch, hidden_size]`, which is both the output and the state.
    The batch axis may be left out, and any other rank raises ValueError. By default `w_i` and `w_h`
    start as `VarianceScaling()` and `b` as zeros.
    """

    def __init__(
        self,
        hidden_size: int,
        w_i_init: Initializer | None = None,
        w_h_init: Initializer | None = None,
        b_init: Initializer | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.hidden_size = hidden_size
        self.w_i_init, self.w_h_init = w_i_init or VarianceScaling(), w_h_init or VarianceScaling()
        self.b_init = b_init or jnp.zeros

    def __call__(self, inputs: ArrayLike, state: PyTree) -> tuple[Array, Array]:
        x, h, size = _one_step(inputs), jnp.asarray(state), self.hidden_size
        w_i = get_parameter("w_i", [x.shape[-1], 3 * size], parameter_dtype(x), self.w_i_init)
        w_h = get_parameter("w_h", [size, 3 * size], parameter_dtype(x), self.w_h_init)
        b = get_parameter("b", [3 * size], parameter_dtype(x), self.b_init)

        # Two thirds of the columns are the gates'. The last third is the candidate's.
        gates, new = (..., slice(2 * size)), (..., slice(2 * size, None))
        from_input = x @ w_i
        update, reset = jnp.split(nn.sigmoid(from_input[gates] + h @ w_h[gates] + b[gates]), 2, -1)
        candidate = jnp.tanh(from_input[new] + (reset * h) @ w_h[new] + b[new])
        h = (1 - update) * h + update * candidate
        return h, h

    def initial_state(self, batch_size: int | None) -> Array:
        return _zero_state(batch_size, [self.hidden_size])


class ConvNDLSTM(RNNCore):
    """An LSTM over signals, images or volumes, whose gates come from convolutions.

    From `[batch, *input_shape, channels]` to `[batch, *input_shape, output_channels]`. The batch
    axis may be left out. Any other rank raises ValueError.
    """

    num_spatial_dims: int

    def __init__(
        self,
        input_shape: Sequence[int],
        output_channels: int,
        kernel_shape: int | Sequence[int],
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.input_shape = tuple(input_shape)
        self.output_channels, self.kernel_shape = output_channels, kernel_shape

    def __call__(self, inputs: ArrayLike, state: LSTMState) -> tuple[Array, LSTMState]:
        sizes = self.num_spatial_dims, 4 * self.output_channels, self.kernel_shape
        from_input = ConvND(*sizes, name="input_to_hidden")(inputs)
        from_hidden = ConvND(*sizes, name="hidden_to_hidden")(state.hidden)
        return lstm_step(from_input + from_hidden, state.cell)

    def initial_state(self, batch_size: int | None) -> LSTMState:
        zeros = _zero_state(batch_size, [*self.input_shape, self.output_channels])
        return LSTMState(zeros, zeros)


class Conv1DLSTM(ConvNDLSTM):
    """An LSTM whose steps are `[batch, width, channels]`. `input_shape` is `[width]`."""

    num_spatial_dims = 1


class Conv2DLSTM(ConvNDLSTM):
    """An LSTM whose steps are `[batch, height, width, channels]`.

    >>> import refnn as hk
    >>> with hk.new_context(rng=0):
    ...     core = hk.Conv2DLSTM(input_shape=[8, 8], output_channels=5, kernel_shape=3)
    ...     core(hk.numpy.ones([2, 8, 8, 3]), core.initial_state(2))[0].shape
    (2, 8, 8, 5)
    """

    num_spatial_dims = 2


class Conv3DLSTM(ConvNDLSTM):
    """An LSTM whose steps are `[batch, depth, height, width, channels]`."""

    num_spatial_dims = 3


def _zero_state(batch_size: int | None, shape: Sequence[int]) -> Array:
    """Zeros of `shape`, behind a batch axis unless `batch_size` is None."""
    return jnp.zeros(shape if batch_size is None else [batch_size, *shape])


def _one_step(inputs: ArrayLike) -> Array:
    x = jnp.asarray(inputs)
    if x.ndim not in (1, 2):
        raise ValueError(
            f"This core takes one step, `[batch, features]` or `[features]`, not {x.type}. "
            "For a sequence, use `dynamic_unroll(core, sequence, state)`."
        )
    return x
