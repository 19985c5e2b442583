"""Combinators that decide how often their sublayer runs, and on which part of the inputs."""

import math
from collections.abc import Sequence
from functools import partial

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import as_array, read_variables
from refnn.core.cell import Cell
from refnn.core.dtypes import Shape
from refnn.core.typing import PyTree
from refnn.stack import loops, machine
from refnn.stack.base import Layer
from refnn.stack.bindings import Binding, Part, scatter, store
from refnn.stack.branching import checked
from refnn.stack.combinators import Combinator, Serial
from refnn.stack.loops import boxed, surrounded
from refnn.stack.machine import Initial, Key, Result, Stack, subkey
from refnn.stack.shapes import as_stack, from_stack
from refnn.stack.sharing import assembled, refilled
from refnn.transforms.control import switch
from refnn.transforms.control.scan import scan_length


class _OwnState(Layer):
    """Holds a combinator's own state, as if it were a sublayer's. It never runs."""

    _parts_held = ("state",)

    def __init__(self, state: PyTree) -> None:  # unlike a real layer, it draws no seed
        self._own_binding = Binding(Cell((), "weights"), Cell(state, "state"), self._own_key)
        self._given_key = Cell(None, "key")


class Wrapper(Combinator):
    _refuses_surplus = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(self._wrap, [layer])

    def _wrap(self, layer: machine.Layer) -> machine.Layer:
        raise NotImplementedError

    @property
    def sublayer(self) -> Layer:
        """The layer inside."""
        return self.sublayers[0]


class Scan(Wrapper):
    """Run a layer on each slice along an axis, handing its last `n_carry` values to the next step.

    It maps (xs..., carry...) to (ys..., last carry...). The axis is swapped with the first. With
    `mode="predict"` the carry is kept in the state, and the next call goes on from there.

    >>> from refnn import stack as tl
    >>> tl.to_list(Scan(Serial(tl.Add(), tl.Dup()))((jnp.array([1, 2, 3]), 10)))
    [[11, 13, 16], 16]
    """

    def __init__(
        self,
        layer: Layer,
        axis: int = 0,
        n_carry: int = 1,
        remat: bool = False,
        mode: str = "train",
    ) -> None:
        self._axis, self._n_carry, self._remat, self._mode = axis, n_carry, remat, mode
        self._carry = _OwnState(())
        super().__init__(layer)
        if not 0 <= n_carry <= min(layer.n_in - 1, layer.n_out):
            raise ValueError(
                f"Scan can't carry {n_carry} values through {layer._heading()}, which must take "
                "them after at least one slice, and return them last. For no carry pass n_carry=0."
            )

    def _holders_of(self, part: Part) -> Sequence[Layer]:
        return [self.sublayer, self._carry] if part == "state" else self.sublayers

    def _wrap(self, layer: machine.Layer) -> machine.Layer:
        n_xs, n_ys = layer.n_in - self._n_carry, layer.n_out - self._n_carry
        loop = surrounded(
            loops.scan(boxed(layer, ()), self._n_carry, self._remat),
            partial(self._swapped, n_xs),
            lambda _, outputs: self._swapped(n_ys, outputs),
        )

        def resuming(weights: PyTree, state: PyTree, key: Key, stack: Stack) -> Result:
            carry = as_stack(state[1]) or stack[n_xs:]
            outputs, (inner, _) = loop.apply(weights, (state[0], ()), key, stack[:n_xs] + carry)
            store(self._carry, state=outputs[n_ys:])  # for later uses, if this layer is shared
            return outputs, (inner, outputs[n_ys:])

        return loop._replace(apply=resuming) if self._mode == "predict" else loop

    def _swapped(self, count: int, stack: Stack) -> Stack:
        """Swap the axis with the first, in the top `count` values."""
        stack = tree.map(as_array, stack)
        top = tree.map(lambda x: x.swapaxes(0, self._axis) if self._axis else x, stack[:count])
        return (*top, *stack[count:])


def Chunk(layer: Layer, chunk_size: int, pass_unchunkable: bool = True) -> Layer:
    """Run a layer on `chunk_size` rows of the batch at a time, in the backward pass too.

    Peak memory then follows the chunk. A batch that the size doesn't divide is one whole chunk,
    or an error without `pass_unchunkable`. For a size under 1 this returns `layer` itself.
    """
    if chunk_size < 1:
        return layer
    loop = Scan(layer, n_carry=0, remat=True)
    # Trax shows the three steps as sublayers, and the weights of the machine's `chunk` nest alike.
    split = Combinator(partial(loops.to_chunks, layer.n_in, chunk_size), (), "ReshapeToChunks")
    merge = Combinator(partial(loops.from_chunks, layer.n_out), (), "ReshapeFromChunks")
    chunk = Serial(split, loop, merge)
    chunk._machine_rule, chunk._operands = partial(_chunk, chunk_size, pass_unchunkable), [layer]
    return chunk


def _chunk(size: int, pass_unchunkable: bool, layer: machine.Layer) -> machine.Layer:
    def checked_batch(stack: Stack) -> Stack:
        batch = scan_length(stack[: layer.n_in], None)
        if batch % size and not pass_unchunkable:
            raise ValueError(
                f"Chunk size {size} must divide batch size {batch}. Choose a size that does, or "
                "let `pass_unchunkable=True` run such a batch whole."
            )
        return stack

    return surrounded(loops.chunk(boxed(layer, ()), size), checked_batch)


class BatchLeadingAxes(Wrapper):
    """Merge all axes but the last few into one batch axis for a layer, and part them afterwards."""

    def __init__(self, layer: Layer, n_last_axes_to_keep: int = 1) -> None:
        super().__init__(layer)
        self._n_kept = n_last_axes_to_keep

    def _wrap(self, layer: machine.Layer) -> machine.Layer:
        def leading(stack: Stack) -> Shape:
            shape = jnp.shape(stack[0])
            return shape[: max(len(shape) - self._n_kept, 0)]

        return surrounded(
            boxed(layer),
            lambda stack: _regrouped(stack, len(leading(stack)), (math.prod(leading(stack)),)),
            lambda stack, outputs: _regrouped(outputs, 1, leading(stack)),
        )


def _regrouped(stack: Stack, count: int, leading: Shape) -> Stack:
    """Give each array `leading` in place of its first `count` axes."""
    return tuple(tree.map(lambda x: jnp.reshape(x, leading + jnp.shape(x)[count:]), stack))


class Cond(Combinator):
    """Run `cond` on the top of the stack, and then `true` or `false` on what lies beneath.

    `cond` gives one scalar. The branches must agree in `n_in` and `n_out` (ValueError), and in the
    shapes and dtypes of their outputs. By default `false` passes one value on.
    """

    _refuses_surplus = True

    def __init__(
        self, cond: Layer, true: Layer, false: Layer | None = None, name: str | None = None
    ) -> None:
        false = Serial() if false is None else false
        layers = [checked("Cond", layer) for layer in (cond, true, false)]
        if cond.n_out != 1:
            raise ValueError(f"The condition of Cond must have one output: {cond._heading()}.")
        if (true.n_in, true.n_out) != (false.n_in, false.n_out):
            raise ValueError(
                f"The branches of Cond must agree in n_in and n_out, but they are "
                f"{true._heading()} and {false._heading()}. The default `false` maps one to one."
            )
        super().__init__(self._choice, layers, name)

    def _choice(
        self, cond: machine.Layer, true: machine.Layer, false: machine.Layer
    ) -> machine.Layer:
        def init(shapes: Stack) -> Initial:
            top, rest = shapes[: cond.n_in], shapes[cond.n_in :]
            weights, state, outputs = zip(cond.init(top), true.init(rest), false.init(rest))
            return weights, state, outputs[1]

        def apply(weights: PyTree, state: PyTree, key: Key, stack: Stack) -> Result:
            top, first = cond.apply(
                weights[0], state[0], subkey(key, 0, self.sublayers), stack[: cond.n_in]
            )
            (chosen,), rest = tree.map(as_array, (top, stack[cond.n_in :]))
            if chosen.shape:
                raise TypeError(
                    f"The condition of Cond must give a scalar, not {chosen.type}. Reduce it with "
                    "`.any()` or `.all()`."
                )
            # Only one branch runs, so a layer that both have is at its first use in either.
            of_true, of_false = zip(self.sublayers[1:], read_variables(state[1:]))
            held = scatter(of_false[0], "state", of_false[1])
            held |= scatter(of_true[0], "state", of_true[1])

            def run(i: int, branch: machine.Layer) -> Result:
                own = assembled(self.sublayers[i], "state", dict(held))
                outputs, own = branch.apply(weights[i], own, subkey(key, i, self.sublayers), rest)
                new = held | scatter(self.sublayers[i], "state", own)
                return outputs, (refilled(*of_true, new), refilled(*of_false, new))

            outputs, others = switch.cond(chosen, partial(run, 1, true), partial(run, 2, false))
            return outputs, (first, *others)

        return machine.Layer(cond.n_in + true.n_in, true.n_out, init, apply)


class Cache(Wrapper):
    """Run a layer once, and give that result for every later input, until the next `init`.

    The state is (the result or (), the layer's state).
    """

    def __init__(self, layer: Layer) -> None:
        self._result = _OwnState(None)  # `init` makes it empty
        super().__init__(layer)

    def _holders_of(self, part: Part) -> Sequence[Layer]:
        return [self._result, self.sublayer] if part == "state" else self.sublayers

    def _wrap(self, layer: machine.Layer) -> machine.Layer:
        def init(shapes: Stack) -> Initial:
            weights, state, outputs = layer.init(shapes)
            return (weights,), ((), state), outputs

        def apply(weights: PyTree, state: PyTree, key: Key, stack: Stack) -> Result:
            result, inner = state
            if result is None:
                raise ValueError("Cache has no state yet. Call `init(signature(inputs))` first.")
            if not tree.leaves(result):
                outputs, inner = layer.apply(weights[0], inner, key, stack)
                result = from_stack(outputs)
                store(self._result, state=result)  # for later uses, if this layer is shared
            return as_stack(result), (result, inner)

        return layer._replace(init=init, apply=apply)
