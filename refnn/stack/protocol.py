"""A layer written Trax's way, whose `forward` reads and writes attributes, as a pure function."""
# mypy: disable-error-code="misc, attr-defined"

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from refnn import tree
from refnn.core.array import Array, read_variables
from refnn.core.typing import PyTree
from refnn.random.keys import PRNGKey, split
from refnn.stack import checks, errors, sharing, unlisted
from refnn.stack.bindings import Part, binding, bound, gather, scatter, store
from refnn.stack.machine import Initial, Key, Stack
from refnn.stack.shapes import abstract, as_stack, from_stack, signature
from refnn.transforms.abstract import eval_shape

if TYPE_CHECKING:
    from refnn.stack.base import Layer, Pair
    from refnn.stack.combinators import Combinator


class Forward:
    """The part of `Layer` that a subclass writes and reads."""

    _state_is_fixed = False  # whether its sizes are those of `init`, whatever the batch
    _is_unlisted = False  # whether a layer initialized it without having it as a sublayer

    def forward(self, inputs: PyTree) -> PyTree:
        """Compute the outputs. Several inputs or outputs are a tuple, and a single one is bare."""
        raise NotImplementedError(f"{type(self).__name__} must define `forward(self, inputs)`.")

    def init_weights_and_state(self, input_signature: PyTree) -> None:
        """Set `self.weights` and `self.state` for inputs like these. By default there are none."""

    @property
    def n_in(self: Layer) -> int:
        """How many values the layer pops."""
        return self._n_in

    @property
    def n_out(self: Layer) -> int:
        """How many values the layer pushes."""
        return self._n_out

    @property
    def sublayers(self: Layer) -> Sequence[Layer]:
        """The layers that this one is made of."""
        return self._sublayers

    @property
    def weights(self: Layer) -> PyTree:
        """A tree of arrays or Variables. In `forward` the Variables have been read.

        Setting a tree of another structure or other shapes than `init` made raises ValueError.
        """
        return self._get_part("weights")

    @weights.setter
    def weights(self: Layer, weights: PyTree) -> None:
        self._set_part("weights", weights)

    @property
    def state(self: Layer) -> PyTree:
        """A tree of arrays that `forward` may replace, and that gradients leave alone."""
        return self._get_part("state")

    @state.setter
    def state(self: Layer, state: PyTree) -> None:
        self._set_part("state", state)

    @property
    def rng(self: Layer) -> Array:
        """The layer's key, which never advances. Setting it splits it among the sublayers."""
        return binding(self).key()

    @rng.setter
    def rng(self: Layer, rng: Array) -> None:
        self._set_rng(rng)

    def pure_fn(
        self: Layer,
        x: PyTree,
        weights: PyTree,
        state: PyTree,
        rng: Array | None,
        use_cache: bool = False,
    ) -> Pair:
        """Return the outputs and the new state, and leave the layer as it was.

        This is the function to give to `grad` and `jit`. A layer that calls its own sublayers
        passes `use_cache`, so that a later use, which is given markers, finds these values.
        """
        outputs, new_state = self._call_bound(x, weights, state, self._rng_or_own(rng))
        if use_cache:
            store(self, weights=weights, state=new_state)
        return outputs, new_state

    def output_signature(self: Layer, input_signature: PyTree) -> PyTree:
        """Return the signature of the outputs, without computing them."""
        return signature(eval_shape(self, abstract(input_signature)))

    def weights_and_state_signature(
        self: Layer, input_signature: PyTree, unsafe: bool = False
    ) -> Pair:
        """Return the signature of what `init` would, and change nothing. `unsafe` is ignored."""
        weights, state = eval_shape(lambda: self._init_anew(input_signature, None)[:2])
        return signature(weights), signature(state)

    def _init_stack(self: Layer, shapes: Stack) -> Initial:
        """Make the weights, and run `forward` on shapes alone to learn those of its outputs."""
        inputs, key = from_stack(shapes), self._rng_or_own(None)
        weights, state = self.init(signature(inputs), use_cache=True)
        outputs = eval_shape(lambda x: self._call_bound(x, weights, state, key)[0], inputs)
        return weights, state, as_stack(outputs)

    def _pure_apply(self: Layer, inputs: PyTree, weights: PyTree, state: PyTree, key: Key) -> Pair:
        """The arguments become the layer's attributes, for as long as `forward` runs."""
        unlisted.check_given(self, weights)
        if self._has_values():
            checks.check_call(self, inputs, weights, state)
        with bound(self, weights, state, key) as bindings:
            if self.sublayers:  # its own cell is free, and keeps the places of the markers
                bindings[self].state.set(tree.map(lambda _: None, state))
            outputs = unlisted.forward(self, inputs)
            new_state = self._present_part("state")
        if new_state is not state:
            store(self, state=new_state)  # where later uses of a shared layer find it
        return outputs, new_state

    def _get_part(self: Layer, part: Part) -> PyTree:
        unlisted.check_given(self, value := self._present_part(part))
        return read_variables(value) if self._is_running() else value

    def _present_part(self: Layer, part: Part) -> PyTree:
        """In `forward`, a sublayer whose first use lies outside this layer stays a marker."""
        value = gather(self, part)
        if part == "state" and self.sublayers and self._is_running():
            given = binding(self).state.get()
            return sharing.refilled(self, given, scatter(self, part, value)) if given else value
        return value

    def _set_part(self: Layer, part: Part, value: PyTree) -> None:
        if not self._is_running():
            checks.check_assignment(self, part, value)
        store(self, **{part: value})

    def _set_rng(self: Layer, rng: Array) -> None:
        keys = split(rng, len(self.sublayers)) if self.sublayers else ()
        if self._is_running():
            binding(self).key = lambda: rng
        else:
            self._given_key.set(rng)
        for sublayer, key in zip(self.sublayers, keys, strict=True):
            sublayer._set_rng(key)

    def _is_running(self: Layer) -> bool:
        return binding(self) is not self._own_binding

    def _own_key(self: Layer) -> Array:
        given: Array | None = self._given_key.get()
        return PRNGKey(self._default_seed) if given is None else given

    def _has_values(self: Layer) -> bool:
        """Say whether the layer makes weights or state itself, and not through sublayers."""
        makes_some = type(self).init_weights_and_state is not Forward.init_weights_and_state
        return makes_some and not self.sublayers and not hasattr(self, "_machine_rule")

    def _check_outputs(self: Layer, inputs: PyTree, outputs: PyTree) -> None:
        """Surplus inputs may pass through, and a combinator's sublayers have been checked."""
        surplus = len(as_stack(inputs)) - self.n_in
        fits = self.sublayers or len(as_stack(outputs)) == self.n_out + surplus
        if outputs is None or not fits:
            raise errors.wrong_outputs(self, outputs)

    def _as_made(self, part: Part, value: PyTree) -> PyTree:
        """Return weights or state in the form that `init` makes, if they have another as well."""
        return value

    def _signature_for(self, weights: PyTree) -> PyTree:
        """Return inputs for which `init` would make such weights, if the weights tell."""


class Combined:
    """The part of a combinator that a subclass with a `forward` of its own builds on."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        methods = cls.forward, cls.init_weights_and_state
        if any(not method.__module__.startswith(f"{__package__}.") for method in methods):
            runs_forward(cls)

    def forward(self: Combinator, inputs: PyTree, weights: PyTree = ()) -> PyTree:
        """Run the sublayers. As in `PureLayer`, the weights are ignored."""
        stack = checks.exactly(self, inputs) if self._refuses_surplus else as_stack(inputs)
        values = self._present_part("weights"), self._present_part("state")
        outputs, self.state = self._machine().apply(*values, self._rng_or_own(None), stack)
        return from_stack(outputs)


def runs_forward(cls: type) -> None:
    """Make a class's layers run its `forward`, where a combinator's go straight to the machine."""
    cls._init_stack, cls._pure_apply = Forward._init_stack, Forward._pure_apply
