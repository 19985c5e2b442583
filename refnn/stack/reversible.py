"""A reversible layer can work out its inputs from its outputs.

A series of them therefore keeps only its last outputs for the backward pass, which rebuilds each
layer's inputs on its way down. Memory doesn't grow with depth, at the price of a second run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import as_array
from refnn.random.keys import fold_in
from refnn.stack.base import Layer
from refnn.stack.bindings import binding, first_uses, gather, scatter
from refnn.stack.calls import apply_plainly, blaming, check_count, rerunning, run_sublayer
from refnn.stack.combinators import Combinator, Serial, checked, stack_effect
from refnn.stack.routing import selection_depth, selection_name
from refnn.stack.shapes import Stack, as_stack, from_stack
from refnn.transforms.grad import vjp
from refnn.transforms.remat import barrier

Reversal = tuple[Any, tuple[Any, Any]]  # the inputs, and the gradients of inputs and weights


class ReversibleLayer(Layer):
    """The base of reversible layers. A subclass writes `forward` and `reverse`."""

    def reverse(
        self, output: Any, weights: Any = (), state: Any = (), new_state: Any = (), rng: Any = None
    ) -> Any:
        """Return the inputs for which `forward` gave `output`."""
        raise NotImplementedError(f"{type(self).__name__} is reversible, so must define `reverse`.")

    def reverse_and_grad(
        self,
        output: Any,
        grad: Any,
        weights: Any = (),
        state: Any = (),
        new_state: Any = (),
        rng: Any = None,
    ) -> Reversal:
        """Return `(inputs, (their gradient, that of the weights))`, given `grad` of `output`."""

        def forward(inputs: Any, weights: Any) -> Stack:
            return as_stack(apply_plainly(self, inputs, weights, state, rng)[0])

        with rerunning(self, weights, state, rng):  # for a `reverse` that reads `self.weights`
            inputs = from_stack(as_stack(self.reverse(output, weights, state, new_state, rng)))
        return inputs, vjp(forward, inputs, weights)[1](as_stack(grad))

    @property
    def has_backward(self) -> bool:
        return True

    def backward(
        self,
        inputs: Any,
        output: Any,
        grad: Any,
        weights: Any,
        state: Any,
        new_state: Any,
        rng: Any,
    ) -> tuple[Any, Any]:
        # Without the barrier `jit` would merge the second run with the first, and keep its values.
        output = tree.map(lambda y: barrier(as_array(y)), output)
        return self.reverse_and_grad(output, grad, weights, state, new_state, rng)[1]


class ReversibleSelect(ReversibleLayer):
    """`Select`, for indices that keep every input. Any others raise ValueError."""

    def __init__(
        self, indices: Sequence[int], n_in: int | None = None, name: str | None = None
    ) -> None:
        name = "Reversible" + selection_name(indices) if name is None else name
        super().__init__(selection_depth(indices, n_in), len(indices), name)
        self._indices = list(indices)
        if lost := sorted(set(range(self.n_in)) - set(indices)):
            raise ValueError(f"{name} can't be reversed: it drops the inputs {lost}. Select all.")

    def forward(self, inputs: Any) -> Any:
        stack = check_count(self, inputs)
        return from_stack(tuple(stack[i] for i in self._indices))

    def reverse(
        self, output: Any, weights: Any = (), state: Any = (), new_state: Any = (), rng: Any = None
    ) -> Any:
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

    def __init__(
        self, *residual_layers: Any, attention_layer: Layer | None = None, name: str | None = None
    ) -> None:
        layers: list[Layer] = [Serial(*residual_layers)]
        if attention_layer is not None:
            layers.append(checked(type(self).__name__, attention_layer))
        count = 1 + stack_effect(layers)[0]
        Combinator.__init__(self, layers, count, count, name)

    def forward(self, inputs: Any) -> Any:
        x, *context = check_count(self, inputs)
        return from_stack((x + self._residual(tuple(context)), *context))

    def _residual(self, stack: Stack) -> Any:
        for index in range(len(self.sublayers)):
            stack = run_sublayer(self, index, stack)
        return stack[0]

    def _pure_residual(self, context: Stack, weights: Any, state: Any, rng: Any) -> Any:
        with rerunning(self, weights, state, rng):
            return self._residual(context)

    def reverse(
        self, output: Any, weights: Any = (), state: Any = (), new_state: Any = (), rng: Any = None
    ) -> Any:
        y, *context = as_stack(output)
        return from_stack((y - self._pure_residual(tuple(context), weights, state, rng), *context))

    def reverse_and_grad(
        self,
        output: Any,
        grad: Any,
        weights: Any = (),
        state: Any = (),
        new_state: Any = (),
        rng: Any = None,
    ) -> Reversal:
        """One run of `f` serves both to subtract and to differentiate."""
        (y, *context), (of_y, *of_context) = as_stack(output), as_stack(grad)

        def residual(context: Stack, weights: Any) -> Any:
            value = self._pure_residual(context, weights, state, rng)
            return jnp.broadcast_to(value, y.shape).astype(y.dtype)

        added, pull_back = vjp(residual, tuple(context), weights)
        through_f, of_weights = pull_back(of_y)
        of_inputs = of_y, *tree.map(jnp.add, tuple(of_context), through_f)
        return from_stack((y - added, *context)), (from_stack(of_inputs), of_weights)


class _Run(NamedTuple):
    weights: Any
    state: Any
    new_state: Any
    rng: Any


class ReversibleSerial(ReversibleLayer, Serial):
    """A Serial of reversible layers, which keeps no activations. Other layers raise ValueError."""

    def __init__(self, *layers: Any) -> None:
        Serial.__init__(self, *layers)
        for layer in self.sublayers:
            if not isinstance(layer, ReversibleLayer):
                raise ValueError(
                    f"{layer.name} is not reversible, so it can't stand in a ReversibleSerial. Put "
                    "it inside a ReversibleHalfResidual."
                )

    def reverse(
        self, output: Any, weights: Any = (), state: Any = (), new_state: Any = (), rng: Any = None
    ) -> Any:
        stack = as_stack(output)
        with rerunning(self, weights, state, rng):
            for layer, run in self._last_to_first(new_state):
                outputs, beneath = _popped(layer, stack)
                with (
                    blaming(layer, "reverse", outputs),
                    rerunning(layer, run.weights, run.state, run.rng),
                ):
                    stack = as_stack(layer.reverse(outputs, *run)) + beneath
        return from_stack(stack)

    def reverse_and_grad(
        self,
        output: Any,
        grad: Any,
        weights: Any = (),
        state: Any = (),
        new_state: Any = (),
        rng: Any = None,
    ) -> Reversal:
        stack, grads = as_stack(output), as_stack(grad)
        sums: dict[Layer, Any] = {}  # a shared layer gets a gradient from each use
        with rerunning(self, weights, state, rng):
            for layer, run in self._last_to_first(new_state):
                (outputs, stack), (of_outputs, grads) = _popped(layer, stack), _popped(layer, grads)
                with blaming(layer, "backward", outputs):
                    inputs, found = layer.reverse_and_grad(outputs, of_outputs, *run)
                stack, grads = as_stack(inputs) + stack, as_stack(found[0]) + grads
                for owner, own in scatter(layer, "weights", found[1]).items():
                    sums[owner] = tree.map(jnp.add, sums[owner], own) if owner in sums else own
        of_weights = gather(self, "weights", sums) if self.sublayers else weights
        return from_stack(stack), (from_stack(grads), of_weights)

    def _last_to_first(self, new_state: Any) -> list[tuple[Any, _Run]]:
        """List the sublayers, each with what it ran with."""
        updates = scatter(self, "state", new_state) if tree.leaves(new_state) else {}
        steps = []
        for index, layer in enumerate(self.sublayers):
            given = gather(layer, "weights"), gather(layer, "state")
            for owner in first_uses(layer).keys() & updates.keys():
                binding(owner).cells["state"].set(updates[owner])  # as later uses saw it
            steps.append((layer, _Run(*given, gather(layer, "state"), fold_in(self.rng, index))))
        return steps[::-1]


def _popped(layer: Layer, stack: Stack) -> tuple[Any, Stack]:
    return from_stack(stack[: layer.n_out]), stack[layer.n_out :]
