"""Combinators that decide how often their sublayer runs, and on which part of the inputs.

State is in cells, so the engine's `scan` and `switch` carry it with no help from here.
"""

import math
from typing import Any

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array, as_array
from refnn.random.keys import fold_in
from refnn.stack.base import Layer, PureLayer
from refnn.stack.bindings import binding
from refnn.stack.calls import check_count, run_sublayer
from refnn.stack.combinators import Combinator, Serial, checked
from refnn.stack.shapes import Stack, as_stack, from_stack
from refnn.transforms.control.scan import scan, scan_length
from refnn.transforms.control.switch import cond
from refnn.transforms.remat import remat


class _Wrapper(Combinator):
    def __init__(self, layer: Layer) -> None:
        layer = checked(type(self).__name__, layer)
        super().__init__([layer], layer.n_in, layer.n_out)

    @property
    def sublayer(self) -> Layer:
        """The layer inside."""
        return self.sublayers[0]


class Scan(_Wrapper):
    """Run a layer on each slice along an axis, handing its last `n_carry` values to the next step.

    It maps (xs..., carry...) to (ys..., last carry...). The axis is swapped with the first. With
    `mode="predict"` the carry is kept in the state, and the next call goes on from there.

    >>> from refnn import stack as tl
    >>> tl.to_list(Scan(Serial(tl.Add(), tl.Dup()))((jnp.array([1, 2, 3]), 10)))
    [[11, 13, 16], 16]
    """

    _own_state_at = 1

    def __init__(
        self,
        layer: Layer,
        axis: int = 0,
        n_carry: int = 1,
        remat: bool = False,
        mode: str = "train",
    ) -> None:
        super().__init__(layer)
        if not 0 <= n_carry <= min(layer.n_in - 1, layer.n_out):
            raise ValueError(
                f"Scan can't carry {n_carry} values through {layer._heading()}, which must take "
                "them after at least one slice, and return them last. For no carry pass n_carry=0."
            )
        self._axis, self._n_carry, self._remat, self._mode = axis, n_carry, remat, mode

    def forward(self, inputs: Any) -> Any:
        stack = tree.map(as_array, check_count(self, inputs))
        n_xs, n_ys = self.n_in - self._n_carry, self.n_out - self._n_carry
        xs, carry = self._swapped(stack[:n_xs]), stack[n_xs:]
        key, saved = binding(self).key, binding(self).cells["state"]
        if self._mode == "predict":
            carry = as_stack(saved.get()) or carry

        def step(carry: Stack, numbered: tuple[Array, Stack]) -> tuple[Stack, Stack]:
            i, slices = numbered
            outputs = run_sublayer(self, 0, slices + carry, lambda: fold_in(key(), i))
            return outputs[n_ys:], outputs[:n_ys]

        numbers = jnp.arange(scan_length(xs, None))
        carry, ys = scan(remat(step) if self._remat else step, carry, (numbers, xs))
        if self._mode == "predict":
            saved.set(carry)
        return from_stack(self._swapped(ys) + carry)

    def _swapped(self, arrays: Stack) -> Any:
        return tree.map(lambda x: x.swapaxes(0, self._axis) if self._axis else x, arrays)


def Chunk(layer: Layer, chunk_size: int, pass_unchunkable: bool = True) -> Layer:
    """Run a layer on `chunk_size` rows of the batch at a time, in the backward pass too.

    Peak memory then follows the chunk. A batch that the size doesn't divide is one whole chunk,
    or an error without `pass_unchunkable`. For a size under 1 this returns `layer` itself.
    """
    if chunk_size < 1:
        return layer

    def to_chunks(inputs: Any) -> Any:
        batch = scan_length(inputs, None)
        if batch % chunk_size and not pass_unchunkable:
            raise ValueError(
                f"Chunk size {chunk_size} must divide batch size {batch}. Choose a size that "
                "does, or let `pass_unchunkable=True` run such a batch whole."
            )
        leading = (1, batch) if batch % chunk_size else (batch // chunk_size, chunk_size)
        return _regrouped(inputs, 1, leading)

    def from_chunks(outputs: Any) -> Any:
        return tree.map(lambda y: _regrouped(y, 2, (math.prod(y.shape[:2]),)), outputs)

    chunked = Scan(layer, n_carry=0, remat=True)
    return Serial(
        PureLayer(to_chunks, layer.n_in, layer.n_in, "ReshapeToChunks"),
        chunked,
        PureLayer(from_chunks, layer.n_out, layer.n_out, "ReshapeFromChunks"),
    )


class BatchLeadingAxes(_Wrapper):
    """Merge all axes but the last few into one batch axis for a layer, and part them afterwards."""

    def __init__(self, layer: Layer, n_last_axes_to_keep: int = 1) -> None:
        super().__init__(layer)
        self._n_kept = n_last_axes_to_keep

    def forward(self, inputs: Any) -> Any:
        stack = check_count(self, inputs)
        shape = jnp.shape(stack[0])
        leading = shape[: max(len(shape) - self._n_kept, 0)]
        merged = _regrouped(stack, len(leading), (math.prod(leading),))
        return from_stack(_regrouped(run_sublayer(self, 0, merged, binding(self).key), 1, leading))


def _regrouped(arrays: Any, count: int, leading: tuple[int, ...]) -> Any:
    """Give each array `leading` in place of its first `count` axes."""
    return tree.map(lambda x: jnp.reshape(x, leading + jnp.shape(x)[count:]), arrays)


class Cond(Combinator):
    """Run `cond` on the top of the stack, and then `true` or `false` on what lies beneath.

    `cond` gives one scalar. The branches must agree in `n_in` and `n_out` (ValueError), and in the
    shapes and dtypes of their outputs. By default `false` passes one value on.
    """

    def __init__(
        self, cond: Layer, true: Layer, false: Layer | None = None, name: str | None = None
    ) -> None:
        given = cond, true, Serial() if false is None else false
        cond, true, false = layers = [checked("Cond", layer) for layer in given]
        if cond.n_out != 1:
            raise ValueError(f"The condition of Cond must have one output: {cond._heading()}.")
        if (true.n_in, true.n_out) != (false.n_in, false.n_out):
            raise ValueError(
                f"The branches of Cond must agree in n_in and n_out, but they are "
                f"{true._heading()} and {false._heading()}. The default `false` maps one to one."
            )
        super().__init__(layers, cond.n_in + true.n_in, true.n_out, name)

    def forward(self, inputs: Any) -> Any:
        stack = tree.map(as_array, run_sublayer(self, 0, check_count(self, inputs)))
        chosen, rest = stack[0], stack[1:]
        if chosen.shape:
            raise TypeError(
                f"The condition of Cond must give a scalar, not {chosen.type}. Reduce it with "
                "`.any()` or `.all()`."
            )
        branches = [lambda: run_sublayer(self, 1, rest), lambda: run_sublayer(self, 2, rest)]
        return from_stack(cond(chosen, *branches))


class Cache(_Wrapper):
    """Run a layer once, and give that result for every later input, until the next `init`.

    The state is (the result or (), the layer's state).
    """

    _own_state_at = 0

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._own_binding.cells["state"].value = None  # `init` makes it empty

    def forward(self, inputs: Any) -> Any:
        stack, kept = check_count(self, inputs), binding(self).cells["state"]
        if kept.get() is None:
            raise ValueError("Cache has no state yet. Call `init(signature(inputs))` first.")
        if not tree.leaves(kept.get()):
            kept.set(from_stack(run_sublayer(self, 0, stack, binding(self).key)))
        return kept.get()
