"""Trax's `Layer` is an object that holds its weights. `_for_machine` makes a pure layer of it."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from itertools import islice
from traceback import walk_stack

from refnn.core.array import Array
from refnn.core.cell import Cell
from refnn.core.interceptors import InterceptorStack
from refnn.core.typing import PyTree
from refnn.stack import checks, errors, files, gradients, machine, nesting, printing, protocol
from refnn.stack.bindings import BOUND, Binding, Part, binding, bound, gather, is_marker, store
from refnn.stack.machine import Key, Result, Stack
from refnn.stack.markers import MARKERS
from refnn.stack.shapes import as_stack, from_stack
from refnn.stack.sharing import resolved

LAYER_CALLS = InterceptorStack("layer")  # around a function like `Layer._pure_apply`
LAYER_INITS = InterceptorStack("layer init")  # around `init_weights_and_state`
Pair = tuple[PyTree, PyTree]


class Layer(protocol.Forward, gradients.Backward, files.Savable, printing.Printable):
    """The base of all layers. A subclass writes `forward`, and perhaps `init_weights_and_state`.

    Both use `self.weights`, `self.state` and `self.rng`. Any other attribute must be private. A
    layer made of others lists them in `self._sublayers`, and its weights are a tuple of theirs.
    """

    _sublayers: Sequence[Layer] = ()
    _parts_held: Sequence[Part] = ("weights", "state")
    _nest_depth = 1
    _refuses_surplus = False  # of inputs, which it would neither use nor pass on

    def __init__(
        self,
        n_in: int = 1,
        n_out: int = 1,
        name: str | None = None,
        sublayers_to_print: Sequence[object] | None = None,
    ) -> None:
        self._n_in, self._n_out, self._sublayers_to_print = n_in, n_out, sublayers_to_print
        self._name = type(self).__name__ if name is None else name
        self._default_seed, self._given_key = random.randint(0, 2**31 - 1), Cell(None, "key")
        self._own_binding = Binding(Cell((), "weights"), Cell((), "state"), self._own_key)
        frames = islice(walk_stack(sys._getframe()), 16)  # errors name the line that made the layer
        self._callers = [(f.f_code.co_filename, f.f_code.co_qualname, n) for f, n in frames]

    def init(
        self, input_signature: PyTree, rng: Array | None = None, use_cache: bool = False
    ) -> Pair:
        """Make weights and state for inputs of this signature, keep them, and return both.

        A layer that initializes its own sublayers passes `use_cache`, and gets markers for one
        that has been initialized already. A failure raises LayerError and changes nothing.
        """
        use_cache = use_cache and binding(self) is not self._own_binding
        if use_cache and binding(self).made is not None:
            return MARKERS["weights"], MARKERS["state"]
        weights, state, bindings = self._init_anew(input_signature, rng, use_cache)
        store(self, weights=weights, state=state)
        for layer, own in bindings.items():
            binding(layer).made = own.made
            layer._is_unlisted = layer not in (BOUND.get() or [layer])
        if rng is not None:
            self.rng = rng
        return weights, state

    def __call__(
        self, x: PyTree, weights: PyTree = None, state: PyTree = None, rng: Array | None = None
    ) -> PyTree:
        """Return the outputs and keep the new state. A failure raises LayerError and keeps none.

        `weights`, `state` and `rng` stand in for the layer's own.
        """
        weights = MARKERS["weights"] if weights is None else weights
        state = gather(self, "state") if state is None else state
        outputs, state = self._call_bound(x, weights, state, self._rng_or_own(rng))
        store(self, state=state)
        return outputs

    def __setattr__(self, name: str, value: PyTree) -> None:
        if not name.startswith("_") and name not in ("weights", "state", "rng"):
            raise errors.public_attribute(name)
        if name == "_sublayers":
            if others := [x for x in value if not isinstance(x, Layer)]:
                raise errors.not_a_layer(vars(self).get("_name") or type(self).__name__, others[0])
            self._nest_depth = 1 + max([x._nest_depth for x in value], default=0)
            if self._nest_depth > nesting.SHALLOW:
                nesting.make_room(self._nest_depth)
        super().__setattr__(name, value)

    def _for_machine(self) -> machine.Layer:
        """Return this layer as the machine's combinators take it."""

        def apply(weights: PyTree, state: PyTree, key: Key, stack: Stack) -> Result:
            run = self._call_bound if is_marker(state) else self._run_checked
            outputs, state = run(from_stack(stack), weights, state, key)
            return as_stack(outputs), state

        return machine.Layer(self._n_in, self._n_out, self._init_stack, apply)

    def _init_anew(
        self, input_signature: PyTree, rng: Array | None, use_cache: bool = False
    ) -> tuple[PyTree, PyTree, dict[Layer, Binding]]:
        """Return new weights and state, and the bindings that they were made in. Keep nothing."""
        with bound(self, MARKERS["weights"], MARKERS["state"], self._rng_or_own(None)) as bindings:
            for own in [] if use_cache else bindings.values():
                own.made = None
            try:
                if rng is not None:
                    self.rng = rng
                LAYER_INITS.around(self.init_weights_and_state, self)(input_signature)
            except Exception as error:
                errors.blame(error, self, "init", input_signature)
            bindings[self].made = None if self._sublayers else checks.record(self, input_signature)
            return gather(self, "weights"), gather(self, "state"), bindings

    def _call_bound(self, inputs: PyTree, weights: PyTree, state: PyTree, key: Key) -> Pair:
        """Run in new bindings, where markers find their values. A later use's state is dropped."""
        with bound(self, weights, state, key):
            if is_marker(state):
                return self._run_checked(inputs, weights, resolved(self, state), key)[0], state
            return self._run_checked(inputs, weights, state, key)

    def _run_checked(self, inputs: PyTree, weights: PyTree, state: PyTree, key: Key) -> Pair:
        """Every call of every layer passes here, where an error gains a line that names it."""

        def checked(inputs: PyTree, weights: PyTree, state: PyTree, key: Key) -> Pair:
            try:
                surplus = len(as_stack(inputs)) - self._n_in
                if surplus < 0 or (surplus and self._refuses_surplus):
                    raise errors.miscount(self, inputs)
                apply = self._apply_with_backward if self.has_backward else self._pure_apply
                outputs, state = apply(inputs, weights, state, key)
                if outputs is None or len(as_stack(outputs)) != self._n_out:
                    self._check_outputs(inputs, outputs)
                return outputs, state
            except Exception as error:
                errors.blame(error, self, "forward", inputs)

        weights = gather(self, "weights") if is_marker(weights) else weights
        return LAYER_CALLS.around(checked, self)(inputs, weights, state, key)

    def _rng_or_own(self, rng: Array | None) -> Key:
        return binding(self).key if rng is None else lambda: rng

    def _holders_of(self, part: Part) -> Sequence[Layer]:
        """Whose values make up the tuple of weights, or that of state."""
        return self._sublayers
