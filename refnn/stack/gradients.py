"""A layer may give its own gradient, which becomes a `custom_vjp` around its pure function."""
# mypy: disable-error-code="misc"

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING

from refnn import tree
from refnn.core.array import Array
from refnn.core.interpreter import current, interpreter
from refnn.core.typing import Function, PyTree
from refnn.stack import errors
from refnn.stack.bindings import bound, gather, store
from refnn.stack.machine import Key
from refnn.transforms.custom import custom_vjp

if TYPE_CHECKING:
    from refnn.stack.base import Layer, Pair


class Backward:
    """The part of `Layer` that a subclass with its own gradient writes."""

    has_backward = False
    """Whether gradients come from `backward`, rather than from differentiating `forward`."""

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
        """Return the gradients of the inputs and of the weights, given `grad` of the output."""
        raise NotImplementedError(f"{type(self).__name__} has_backward, so must define `backward`.")

    def _apply_with_backward(
        self: Layer, inputs: PyTree, weights: PyTree, state: PyTree, key: Key
    ) -> Pair:
        def call(inputs: PyTree, weights: PyTree, state: PyTree, held: PyTree, rng: Array) -> Pair:
            with bound(self, weights, held, self._rng_or_own(rng)):
                return self._pure_apply(inputs, weights, state, self._rng_or_own(rng))

        def forward(*args: PyTree) -> Pair:
            result = call(*args)
            return result, (args, result)

        def backward(residuals: PyTree, cotangents: PyTree) -> tuple[PyTree, ...]:
            (inputs, weights, state, held, rng), (outputs, new_state) = residuals
            try:
                with bound(self, weights, held, self._rng_or_own(rng)):
                    of_inputs, of_weights = self.backward(
                        inputs, outputs, cotangents[0], weights, state, new_state, rng
                    )
            except Exception as error:
                errors.blame(error, self, "backward", inputs)
            found = _nested_like(inputs, of_inputs), _nested_like(weights, of_weights)
            return *found, None, None, None

        call.__name__ = self._shown()
        rule = custom_vjp(call)
        rule.defvjp(_under_present_scopes(forward), _under_present_scopes(backward))
        # The rule may run after this call has ended, so it takes along what the markers stand for.
        with bound(self, weights, state, key):
            weights, held = gather(self, "weights"), gather(self, "state")
        outputs, new_state = rule(inputs, weights, state, held, key())
        store(self, state=new_state)
        return outputs, new_state


def _under_present_scopes(rule: Function) -> Function:
    """A rule may run after the call has ended, but must meet the same getters and policies."""
    scopes = contextvars.copy_context()

    def resumed(*args: PyTree) -> PyTree:
        copy = scopes.copy()
        copy.run(interpreter.assign, current())  # its operations belong to whoever runs it
        return copy.run(rule, *args)

    return resumed


def _nested_like(values: PyTree, gradients: PyTree) -> PyTree:
    """A layer may answer a list with a tuple."""
    structure, found = tree.structure(values), tree.leaves(gradients)
    return structure.unflatten(found) if len(found) == structure.num_leaves else gradients
