"""An LSTM over signals, images or volumes: its gates come from convolutions, not from a Linear."""

from collections.abc import Sequence

from refnn.core.array import Array
from refnn.core.typing import ArrayLike
from refnn.layers.convolution import ConvND
from refnn.layers.recurrent import LSTMState, RNNCore, lstm_step, zero_state


class ConvNDLSTM(RNNCore):
    """From `[batch, *input_shape, channels]` to `[batch, *input_shape, output_channels]`.

    The batch axis may be left out. Any other rank raises ValueError.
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
        zeros = zero_state(batch_size, [*self.input_shape, self.output_channels])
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
