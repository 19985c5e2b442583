"""A reversible layer can work out its inputs from its outputs.

A series of them therefore keeps only its last outputs for the backward pass, which rebuilds each
layer's inputs on its way down. Memory doesn't grow with depth, at the price of a second run.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array, as_array
from refnn.core.typing import PyTree
from refnn.random.keys import split
from refnn.stack import errors, machine
from refnn.stack.base import Layer, Pair
from refnn.stack.bindings import bound, gather, scatter, store
from refnn.stack.combinators import Combinator, Serial
from refnn.stack.loops import surrounded
from refnn.stack.machine import Stack
from refnn.stack.shapes import as_stack, from_stack
from refnn.stack.sharing import assembled, resolved
from refnn.transforms.grad import vjp
from refnn.transforms.remat import barrier

Reversal = tuple[PyTree, Pair]  # the inputs, and the gradients of inputs and weights


class _Run(NamedTuple):
    """What a call ran with and left behind, in the order that `reverse` takes them."""

    weights: PyTree
    state: PyTree
    new_state: PyTree
    rng: Array | None


class ReversibleLayer(Layer):
    """The base of reversible layers. A subclass writes `forward` and `reverse`."""

    has_backward = True

    def reverse(
        self,
        output: PyTree,
        weights: PyTree = (),
        state: PyTree = (),
        new_state: PyTree = (),
        rng: PyTree = None,
    ) -> PyTree:
        """Return the inputs for which `forward` gave `output`."""
        return self._undo(output, _Run(weights, state, new_state, rng))

    def reverse_and_grad(
        self,
        output: PyTree,
        grad: PyTree,
        weights: PyTree = (),
        state: PyTree = (),
        new_state: PyTree = (),
        rng: PyTree = None,
    ) -> Reversal:
        """Return `(inputs, (their gradient, that of the weights))`, given `grad` of `output`."""
        return self._undo_with_grad(output, grad, _Run(weights, state, new_state, rng))

    def backward(
        self,
        inputs: PyTree,
        output: PyTree,
        grad: PyTree,
        weights: PyTree,
        state: PyTree,
        new_state: PyTree,
        rng: Array,
    ) -> Pair:
        # Without the barrier `jit` would merge the second run with the first, and keep its values.
        output = tree.map(lambda y: barrier(as_array(y)), output)
        return self.reverse_and_grad(output, grad, weights, state, new_state, rng)[1]

    def _undo(self, output: PyTree, run: _Run) -> PyTree:
        raise NotImplementedError(f"{type(self).__name__} is reversible, so must define `reverse`.")

    def _undo_with_grad(self, output: PyTree, grad: PyTree, run: _Run) -> Reversal:
        def forward(inputs: PyTree, weights: PyTree) -> Stack:
            with self._as_in(run._replace(weights=weights)):
                key = self._rng_or_own(run.rng)
                return as_stack(self._pure_apply(inputs, weights, run.state, key)[0])

        with self._as_in(run):  # for a `reverse` that reads `self.weights`
            inputs = from_stack(as_stack(self.reverse(output, *run)))
        return inputs, vjp(forward, inputs, run.weights)[1](as_stack(grad))

    def _as_in(self, run: _Run) -> AbstractContextManager[object]:
        """Give the layer the weights, state and key of one run, to repeat or to undo that run."""
        return bound(self, run.weights, run.state, self._rng_or_own(run.rng))


class ReversibleSelect(ReversibleLayer, Combinator):
    """`Select`, for indices that keep every input. Any others raise ValueError."""

    _refuses_surplus = True

    def __init__(
        self, indices: Sequence[int], n_in: int | None = None, name: str | None = None
    ) -> None:
        name = f"ReversibleSelect{indices}".replace(" ", "") if name is None else name
        self._indices = list(indices)
        Combinator.__init__(self, partial(machine.select, self._indices, n_in), (), name)
        if lost := sorted(set(range(self.n_in)) - set(indices)):
            raise ValueError(
                f"{self._shown()} can't be reversed: it drops the inputs {lost}. Select all."
            )

    def _undo(self, output: PyTree, run: _Run) -> PyTree:
        stack = as_stack(output)
        return from_stack(tuple(stack[self._indices.index(i)] for i in range(self.n_in)))


def ReversibleSwap() -> ReversibleSelect:
    """Exchange the top two values."""
    return ReversibleSelect([1, 0], name="ReversibleSwap")


class ReversibleHalfResidual(ReversibleLayer, Combinator):
    """Map (x, context...) to (x + f(context...), context...), which a subtraction undoes.

    `f` is the layers in series, and then `attention_layer` if there is one. Only its top output
    counts. Two of these with a `ReversibleSwap` after each are one block of a RevNet.

    >>> from refnn import stack as tl
    >>> half = ReversibleHalfResidual(tl.Fn("Square", lambda x: x * x))
    >>> tl.to_list(half((1, 3))), half.reverse((10, 3), half.weights, half.state)
    ([10, 3], (1, 3))
    """

    _refuses_surplus = True

    def __init__(
        self,
        *residual_layers: PyTree,
        attention_layer: Layer | None = None,
        name: str | None = None,
    ) -> None:
        attention = [] if attention_layer is None else [attention_layer]
        Combinator.__init__(self, _half_residual, [Serial(*residual_layers), *attention], name)

    def _residual(self, context: Stack, run: _Run) -> PyTree:
        f = machine.serial(*[layer._for_machine() for layer in self.sublayers])
        with self._as_in(run):
            weights, state = gather(self, "weights"), resolved(self, run.state)
            return f.apply(weights, state, self._rng_or_own(run.rng), context)[0][0]

    def _undo(self, output: PyTree, run: _Run) -> PyTree:
        y, *context = as_stack(output)
        return from_stack((y - self._residual(tuple(context), run), *context))

    def _undo_with_grad(self, output: PyTree, grad: PyTree, run: _Run) -> Reversal:
        """One run of `f` serves both to subtract and to differentiate."""
        (y, *context), (of_y, *of_context) = as_stack(output), as_stack(grad)

        def residual(context: Stack, weights: PyTree) -> PyTree:
            value = self._residual(context, run._replace(weights=weights))
            return jnp.broadcast_to(value, y.shape).astype(y.dtype)

        added, pull_back = vjp(residual, tuple(context), run.weights)
        through_f, of_weights = pull_back(of_y)
        of_inputs = of_y, *tree.map(jnp.add, tuple(of_context), through_f)
        return from_stack((y - added, *context)), (from_stack(of_inputs), of_weights)


def _half_residual(*layers: machine.Layer) -> machine.Layer:
    f = machine.serial(*layers)
    half = surrounded(f, lambda stack: stack[1:], lambda stack, ys: (stack[0] + ys[0], *stack[1:]))
    return half._replace(n_in=1 + f.n_in, n_out=1 + f.n_in)


class ReversibleSerial(ReversibleLayer, Serial):
    """A Serial of reversible layers, which keeps no activations. Other layers raise ValueError."""

    def __init__(self, *layers: PyTree) -> None:
        Serial.__init__(self, *layers)
        for layer in self.sublayers:
            if not isinstance(layer, ReversibleLayer):
                raise ValueError(
                    f"{layer._shown()} is not reversible, so it can't stand in a "
                    "ReversibleSerial. Put it inside a ReversibleHalfResidual."
                )

    def _undo(self, output: PyTree, run: _Run) -> PyTree:
        stack = as_stack(output)
        with self._as_in(run):
            for layer, step in self._last_to_first(run):
                outputs, beneath = _popped(layer, stack)
                try:
                    with layer._as_in(step):
                        stack = as_stack(layer.reverse(outputs, *step)) + beneath
                except Exception as error:
                    errors.blame(error, layer, "reverse", outputs)
        return from_stack(stack)

    def _undo_with_grad(self, output: PyTree, grad: PyTree, run: _Run) -> Reversal:
        stack, grads = as_stack(output), as_stack(grad)
        sums: dict[Layer, PyTree] = {}  # a shared layer gets a gradient from each use
        with self._as_in(run):
            for layer, step in self._last_to_first(run):
                (outputs, stack), (of_outputs, grads) = _popped(layer, stack), _popped(layer, grads)
                try:
                    inputs, found = layer.reverse_and_grad(outputs, of_outputs, *step)
                except Exception as error:
                    errors.blame(error, layer, "backward", outputs)
                stack, grads = as_stack(inputs) + stack, as_stack(found[0]) + grads
                for owner, own in scatter(layer, "weights", found[1]).items():
                    sums[owner] = tree.map(jnp.add, sums[owner], own) if owner in sums else own
        of_weights = assembled(self, "weights", sums) if self.sublayers else run.weights
        return from_stack(stack), (from_stack(grads), of_weights)

    def _last_to_first(self, run: _Run) -> list[tuple[PyTree, _Run]]:
        """List the sublayers, each with what it ran with."""
        state = resolved(self, run.state)
        new_state = resolved(self, run.new_state) if tree.leaves(run.new_state) else state
        store(self, state=new_state)  # which is what the later uses of a shared layer saw
        keys = split(self.rng, len(self.sublayers))
        runs = [
            _Run(gather(x, "weights"), resolved(x, old), resolved(x, new), key)
            for x, old, new, key in zip(self.sublayers, state, new_state, keys)
        ]
        return list(zip(self.sublayers, runs))[::-1]


def _popped(layer: Layer, stack: Stack) -> tuple[PyTree, Stack]:
    return from_stack(stack[: layer.n_out]), stack[layer.n_out :]
