"""Recurrent layers. The inputs' share of every gate is computed first, for all steps at once.

A cell is a layer that takes a whole sequence too, so a stack runs its cells one after another.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from refnn import numpy as jnp
from refnn import tree
from refnn.checkpoint.models.layer import Layer, Run, Unary, values_of
from refnn.checkpoint.models.layers.convolution import Sizes, Spatial, sliding
from refnn.checkpoint.models.layers.noise import dropped
from refnn.core.array import Array
from refnn.core.typing import PyTree
from refnn.lax.convolution import convolve
from refnn.layers.recurrent_unrolling import dynamic_unroll
from refnn.modules.context import get_state, set_state

States = list[Array]  # the first is also the output
Step = Callable[[Array, States], States]


class Recurrent(Layer):
    return_sequences: bool = False
    return_state: bool = False
    go_backwards: bool = False
    stateful: bool = False
    time_major: bool = False
    zero_output_for_mask: bool = False

    INERT = "unroll use_cudnn implementation unit_forget_bias input_length input_dim"
    state_count = 1

    def unrolled(
        self, run: Run, x: Array, mask: Array | None, states: States
    ) -> tuple[Array, States]:
        """Return every output and the last states. With no `states`, start from zeros."""
        raise NotImplementedError

    def call(
        self, run: Run, sequences: PyTree, initial_state: PyTree = None, constants: None = None
    ) -> PyTree:
        x, given, mask = operands(run, sequences, initial_state, constants)
        if self.time_major:
            x, mask = tree.map(lambda x: x.swapaxes(0, 1), (x, mask))
        if self.go_backwards:
            x, mask = tree.map(lambda x: jnp.flip(x, 1), (x, mask))
        if self.stateful and not given:
            given = get_state("states", (), init=lambda *_: [])
        y, states = self.unrolled(run, x, mask, [state.astype(x.dtype) for state in given])
        if self.stateful:
            set_state("states", states)
        if mask is not None and self.zero_output_for_mask:
            y = _where(mask, y, jnp.zeros_like(y))
        if self.site.kind.endswith(("Cell", "Cells")):
            return [y, *states]
        if not self.return_sequences:
            y = y[:, -1]
        elif self.site.version < (3, 16):
            run.output_masks = [run.mask]
        y = y.swapaxes(0, 1) if self.time_major and self.return_sequences else y
        return [y, *states] if self.return_state else y


def operands(
    run: Run, sequences: PyTree, initial_state: PyTree, constants: None
) -> tuple[Array, States, Array | None]:
    """Return the sequence, the states to start from, and the mask to heed."""
    if constants is not None:
        raise NotImplementedError("A recurrent layer's `constants` aren't implemented.")
    x, *states = tree.leaves([sequences, initial_state])  # Keras 2 lists them together
    # Keras 3 hands a layer its input's mask only if it has no other tensor argument.
    is_heeded = run.layer.is_keras_2 or run.is_mask_stated or not states
    mask = run.mask.astype(bool) if is_heeded and run.mask is not None else None
    return x.astype(run.dtype), states, mask


def _where(mask: Array, new: Array, old: Array) -> Array:
    return jnp.where(mask[..., *[None] * (new.ndim - mask.ndim)], new, old)


class Cell(Recurrent):
    activation: Unary = jnp.tanh
    use_bias: bool = True
    dropout: float = 0.0
    recurrent_dropout: float = 0.0

    GATES = 1

    def weight_names(self) -> list[str]:
        return ["kernel", "recurrent_kernel", *["bias"] * self.use_bias]

    def project(self, run: Run, x: Array) -> Array:
        """Return the inputs' share of the gates, side by side."""
        raise NotImplementedError

    def stepper(self, run: Run, kept: Unary) -> Step:
        """Read the weights that each step needs. `kept` is the dropout of the previous output."""
        raise NotImplementedError

    def unrolled(
        self, run: Run, x: Array, mask: Array | None, states: States
    ) -> tuple[Array, States]:
        gates = self.project(run, dropped(run, self.dropout, x, [1]))
        zeros = jnp.zeros((len(x), *gates.shape[2:-1], gates.shape[-1] // self.GATES), x.dtype)
        scale = dropped(run, self.recurrent_dropout, jnp.ones_like(zeros))
        is_dropping = run.training and self.recurrent_dropout
        step = self.stepper(run, lambda h: h * scale if is_dropping else h)

        def core(inputs: PyTree, carry: PyTree) -> PyTree:
            (gates, counts), (_, *states) = inputs, carry
            states = step(gates, states)
            new = [states[0], *states]
            if counts is not None:  # a masked step repeats the last output, and keeps the states
                new = [_where(counts, *pair) for pair in zip(new, carry)]
            return new[0], new

        first = [zeros, *(states or [zeros] * self.state_count)]
        y, (_, *last) = dynamic_unroll(core, (gates, mask), first, time_major=False)
        return y, last


class DenseCell(Cell):
    units: int

    def bias(self, run: Run) -> Array:
        return run.weight("bias", [self.GATES * self.units])

    def project(self, run: Run, x: Array) -> Array:
        gates = x @ run.weight("kernel", (x.shape[-1], self.GATES * self.units))
        return gates + self.bias(run) if self.use_bias else gates

    def recurrent_kernel(self, run: Run) -> Array:
        return run.weight("recurrent_kernel", (self.units, self.GATES * self.units))


class SimpleRNN(DenseCell, kinds="SimpleRNN(Cell)?"):
    def stepper(self, run: Run, kept: Unary) -> Step:
        w = self.recurrent_kernel(run)
        return lambda gates, states: [self.activation(gates + kept(states[0]) @ w)]


class GRU(DenseCell, kinds="GRU(Cell)?"):
    """With `reset_after` the reset gate acts after the product, which then has its own bias."""

    recurrent_activation: Unary
    reset_after: bool = False

    GATES = 3

    def bias(self, run: Run, row: int = 0) -> Array:
        return (
            run.weight("bias", (2, 3 * self.units))[row] if self.reset_after else super().bias(run)
        )

    def stepper(self, run: Run, kept: Unary) -> Step:
        w, n = self.recurrent_kernel(run), 2 * self.units
        b = self.bias(run, 1) if self.reset_after and self.use_bias else 0
        of_gates, of_candidate = (w, None) if self.reset_after else (w[:, :n], w[:, n:])

        def step(gates: Array, states: States) -> States:
            h = states[0]
            own = kept(h) @ of_gates + b
            z, r = map(self.recurrent_activation, jnp.split(gates[:, :n] + own[:, :n], 2, -1))
            past = r * own[:, n:] if of_candidate is None else (r * kept(h)) @ of_candidate
            return [z * h + (1 - z) * self.activation(gates[:, n:] + past)]

        return step


class Memory(Cell):
    """The gates of an LSTM: input, forget, candidate and output."""

    recurrent_activation: Unary

    GATES = 4
    state_count = 2

    def remember(self, gates: Array, c: Array) -> States:
        i, f, candidate, o = jnp.split(gates, 4, -1)
        i, f, o = map(self.recurrent_activation, (i, f, o))
        c = f * c + i * self.activation(candidate)
        return [o * self.activation(c), c]


class LSTM(DenseCell, Memory, kinds="LSTM(Cell)?"):
    def stepper(self, run: Run, kept: Unary) -> Step:
        w = self.recurrent_kernel(run)
        return lambda gates, states: self.remember(gates + kept(states[0]) @ w, states[1])


class ConvLSTM(Memory, Spatial, kinds="ConvLSTM[123]D"):
    filters: int
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Literal["valid", "same"] = "valid"
    dilation_rate: Sizes = 1

    def unrolled(
        self, run: Run, x: Array, mask: Array | None, states: States
    ) -> tuple[Array, States]:
        states = [self.channels_last(state) for state in states]
        y, states = super().unrolled(run, self.channels_last(x, 2), mask, states)
        return self.in_format(y, 2), [self.in_format(state) for state in states]

    def project(self, run: Run, x: Array) -> Array:
        window, frames = self.sizes(self.kernel_size), x.reshape(-1, *x.shape[2:])
        w = run.weight("kernel", (*window, x.shape[-1], 4 * self.filters))
        steps = self.sizes(self.strides), self.padding, None, self.sizes(self.dilation_rate)
        gates = convolve(frames, w, sliding(frames, window, *steps))
        gates = gates.reshape(*x.shape[:2], *gates.shape[1:])
        return gates + run.weight("bias", gates.shape[-1:]) if self.use_bias else gates

    def stepper(self, run: Run, kept: Unary) -> Step:
        window = self.sizes(self.kernel_size)
        w = run.weight("recurrent_kernel", (*window, self.filters, 4 * self.filters))

        def step(gates: Array, states: States) -> States:
            h, c = states
            return self.remember(gates + convolve(kept(h), w, sliding(h, window, None, "same")), c)

        return step


class Stack(Recurrent, kinds="StackedRNNCells"):
    cells: Sequence[Layer]

    def __post_init__(self) -> None:
        for cell in self.parts():
            if not isinstance(cell, Recurrent) or not cell.site.kind.endswith(("Cell", "Cells")):
                raise ValueError(f"a {cell.site.kind} can't be a cell")
        self.state_count = sum(cell.state_count for cell in self.parts())

    def parts(self) -> Sequence[Recurrent]:
        return self.cells  # type: ignore[return-value]

    def unrolled(
        self, run: Run, x: Array, mask: Array | None, states: States
    ) -> tuple[Array, States]:
        last: States = []
        for cell in self.parts():
            own = states[len(last) : len(last) + cell.state_count]
            x, *new = values_of(cell(run.outer, x, own, mask=mask))
            last += new
        return x, last


class RNN(Stack, kinds="RNN"):
    cell: Layer
    cells: Sequence[Layer] = ()

    def parts(self) -> Sequence[Recurrent]:
        return [self.cell]  # type: ignore[list-item]
