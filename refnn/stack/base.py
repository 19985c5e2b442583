"""A layer pops `n_in` values from a stack and pushes `n_out`. It has weights, state and a key."""

from __future__ import annotations

import inspect
import os
import random
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from refnn import tree
from refnn.core.array import Array, read_variables
from refnn.core.cell import Cell
from refnn.random.keys import PRNGKey, split
from refnn.stack import calls, files
from refnn.stack.bindings import (
    EMPTY_STATE,
    EMPTY_WEIGHTS,
    GET_STATE_FROM_CACHE,
    GET_WEIGHTS_FROM_CACHE,
    Binding,
    Part,
    binding,
    first_uses,
    gather,
    is_bound,
    is_marker,
    store,
)
from refnn.stack.errors import origin_of
from refnn.stack.shapes import result_signature


class Layer:
    """The base of all layers. A subclass writes `forward`, and perhaps `init_weights_and_state`.

    Both use `self.weights`, `self.state` and `self.rng`. Any other attribute must be private. A
    layer made of others lists them in `self._sublayers`, and its weights are a tuple of theirs.

    >>> from refnn import numpy as jnp, stack as tl
    >>> class Scale(Layer):
    ...     def init_weights_and_state(self, input_signature):
    ...         self.weights = 2 * jnp.ones(input_signature.shape[-1:])
    ...     def forward(self, x):
    ...         return self.weights * x
    >>> layer = Scale()
    >>> layer.init(tl.ShapeDtype((2,)))
    (Array([2., 2.], dtype=float32), ())
    >>> layer(jnp.array([1.0, 3.0]))
    Array([2., 6.], dtype=float32)
    """

    _own_state_at: int | None = None  # where a combinator's own state stands among its sublayers'
    _weight_count: int | None = None  # how many arrays `init` made

    def __init__(
        self,
        n_in: int = 1,
        n_out: int = 1,
        name: str | None = None,
        sublayers_to_print: Sequence[Any] | None = None,
    ) -> None:
        self._n_in, self._n_out = n_in, n_out
        self._name = type(self).__name__ if name is None else name
        self._sublayers: Sequence[Layer] = ()
        self._sublayers_to_print = sublayers_to_print
        self._origin = origin_of(self)
        self._default_seed = random.randint(0, 2**31 - 1)
        self._given_key = Cell(None, f"the key of {self._name}")
        self._own_binding = Binding.holding(self._name, EMPTY_WEIGHTS, EMPTY_STATE, self._own_key)

    def forward(self, inputs: Any) -> Any:
        """Compute the outputs. Several inputs or outputs are a tuple, and a single one is bare."""
        raise NotImplementedError(f"{type(self).__name__} must define `forward(self, inputs)`.")

    def init_weights_and_state(self, input_signature: Any) -> None:
        """Set `self.weights` and `self.state` for inputs like these. By default there are none."""

    @property
    def has_backward(self) -> bool:
        """Whether gradients come from `backward`, rather than from differentiating `forward`."""
        return False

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
        """Return the gradients of the inputs and of the weights, given `grad` of the output."""
        raise NotImplementedError(f"{type(self).__name__} has_backward, so must define `backward`.")

    def init(self, input_signature: Any, rng: Any = None, use_cache: bool = False) -> Any:
        """Make weights and state for inputs of this signature, keep them, and return both.

        A layer that initializes its own sublayers passes `use_cache`, and gets markers for one
        that has been initialized already. A failure raises LayerError and changes nothing.
        """
        if under_way := calls.INITIALIZING.get():
            if not use_cache:
                under_way.pending.update(first_uses(self))
            elif self not in under_way.pending and is_bound(self):
                return GET_WEIGHTS_FROM_CACHE, GET_STATE_FROM_CACHE
        weights, state = calls.initial_values(self, input_signature, rng)
        self.weights, self.state = weights, state
        if not under_way:
            self._count_weights()
        if rng is not None:
            self.rng = rng
        return weights, state

    def __call__(self, x: Any, weights: Any = None, state: Any = None, rng: Any = None) -> Any:
        """Return the outputs and keep the new state. A failure raises LayerError and keeps none.

        `weights`, `state` and `rng` stand in for the layer's own.
        """
        weights = GET_WEIGHTS_FROM_CACHE if weights is None else weights
        state = GET_STATE_FROM_CACHE if state is None else state
        outputs, self.state = calls.apply(self, x, weights, state, calls.key_for(self, rng))
        return outputs

    def pure_fn(
        self, x: Any, weights: Any, state: Any, rng: Any, use_cache: bool = False
    ) -> tuple[Any, Any]:
        """Return the outputs and the new state, and leave the layer as it was.

        This is the function to give to `grad` and `jit`. A layer that calls its own sublayers
        passes `use_cache`, so that a later use, which is given markers, finds these values.
        """
        outputs, new_state = calls.apply(self, x, weights, state, calls.key_for(self, rng))
        if is_marker(state):
            return outputs, GET_STATE_FROM_CACHE
        if use_cache:
            self.weights, self.state = weights, new_state
        return outputs, new_state

    def output_signature(self, input_signature: Any) -> Any:
        """Return the signature of the outputs, without computing them."""
        return result_signature(self, input_signature)

    def weights_and_state_signature(self, input_signature: Any, unsafe: bool = False) -> Any:
        """Return the signature of what `init` would, and change nothing. `unsafe` is ignored."""

        def initial() -> tuple[Any, Any]:
            with calls.INITIALIZING.set(None):
                return calls.initial_values(self, input_signature, None)

        return result_signature(initial)

    def save_to_file(
        self,
        file_name: str | os.PathLike[str],
        weights_only: bool = False,
        input_signature: Any = None,
    ) -> None:
        """Write the weights, the state unless `weights_only`, and any signature to a checkpoint."""
        files.save(self, file_name, weights_only, input_signature)

    def init_from_file(
        self,
        file_name: str | os.PathLike[str],
        weights_only: bool = False,
        input_signature: Any = None,
    ) -> tuple[Any, Any]:
        """Take weights and state from a file of `save_to_file` or of Trax, and return both.

        A layer that hasn't been initialized needs a signature, from the file or from here. With
        `weights_only`, one from here also resets the state. Arrays that don't fit raise LayerError,
        and nothing changes.
        """
        files.load(self, file_name, weights_only, input_signature)
        self._count_weights()
        return self.weights, self.state

    @property
    def name(self) -> str:
        """The name that printing and errors show."""
        return self._name

    @property
    def n_in(self) -> int:
        """How many values the layer pops."""
        return self._n_in

    @property
    def n_out(self) -> int:
        """How many values the layer pushes."""
        return self._n_out

    @property
    def sublayers(self) -> Sequence[Layer]:
        """The layers that this one is made of."""
        return self._sublayers

    @property
    def weights(self) -> Any:
        """A tree of arrays or Variables. In `forward` the Variables have been read."""
        weights = self._part("weights")
        # Arithmetic would take () for an empty array, and might not fail.
        is_empty = isinstance(weights, tuple) and not weights
        if is_empty and is_bound(self) and not calls.INITIALIZING.get() and self._lacks_weights():
            raise ValueError("It read `self.weights`, which is empty.")
        return weights

    @weights.setter
    def weights(self, weights: Any) -> None:
        store(self, "weights", weights)

    @property
    def state(self) -> Any:
        """A tree of arrays that `forward` may replace, and that gradients leave alone."""
        return self._part("state")

    @state.setter
    def state(self, state: Any) -> None:
        store(self, "state", state)

    @property
    def rng(self) -> Array:
        """The layer's key, which never advances. Setting it splits it among the sublayers."""
        return binding(self).key()

    @rng.setter
    def rng(self, rng: Array) -> None:
        keys = split(rng, len(self.sublayers)) if self.sublayers else ()
        if is_bound(self):
            binding(self).key = lambda: rng
        else:
            self._given_key.set(rng)
        for sublayer, key in zip(self.sublayers, keys, strict=True):
            sublayer.rng = key

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in ("weights", "state", "rng"):
            raise ValueError(
                f"Can't set {name!r} on a layer: only weights, state and rng are public. Check the "
                f"spelling, or name the attribute '_{name}'."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = self.sublayers if self._sublayers_to_print is None else self._sublayers_to_print
        lines = "\n".join(filter(None, map(str, shown)))  # a layer with no name is invisible
        heading = self.name + self._counts()
        return f"{heading}[\n{textwrap.indent(lines, '  ')}\n]" if lines else heading

    def _counts(self) -> str:
        counts = ("in", self.n_in), ("out", self.n_out)
        return "".join(f"_{word}{n}" for word, n in counts if n != 1)

    def _heading(self) -> str:
        return (self.name or type(self).__name__.lstrip("_")) + self._counts()

    def _part(self, part: Part) -> Any:
        value = gather(self, part)
        return read_variables(value) if is_bound(self) else value

    def _own_key(self) -> Array:
        given: Array | None = self._given_key.get()
        return PRNGKey(self._default_seed) if given is None else given

    def _count_weights(self) -> None:
        for layer in first_uses(self):
            if not layer.sublayers:
                layer._weight_count = len(tree.leaves(gather(layer, "weights")))

    def _lacks_weights(self) -> bool:
        makes_some = type(self).init_weights_and_state is not Layer.init_weights_and_state
        never_made = not self.sublayers and self._weight_count is None
        return makes_some and never_made and not tree.leaves(gather(self, "weights"))

    def _forward_initializes(self) -> bool:
        """Say whether running `forward` on shapes is all that `init_weights_and_state` does."""
        return False

    def _defers_counts(self) -> bool:
        """Say whether checking the numbers of inputs and outputs is left to other layers."""
        return False


class PureLayer(Layer):
    """A layer with no weights or state, which gives its inputs to `forward_fn` as one argument."""

    def __init__(
        self,
        forward_fn: Callable[[Any], Any],
        n_in: int = 1,
        n_out: int = 1,
        name: str = "PureLayer",
    ) -> None:
        super().__init__(n_in, n_out, name)
        self._forward_fn = forward_fn

    def forward(self, inputs: Any, weights: Any = EMPTY_WEIGHTS) -> Any:
        """Return `forward_fn(inputs)`. The weights are ignored."""
        if self.n_in != 1:
            calls.check_count(self, inputs)
        outputs = self._forward_fn(inputs)
        return () if isinstance(outputs, list) and not outputs else outputs

    def forward_with_state(
        self, inputs: Any, weights: Any = EMPTY_WEIGHTS, state: Any = EMPTY_STATE, rng: Any = None
    ) -> tuple[Any, Any]:
        """Return the outputs, and the state as it was."""
        return self.forward(inputs), state


class _Function(PureLayer):
    def forward(self, inputs: Any, weights: Any = EMPTY_WEIGHTS) -> Any:
        return self._forward_fn(*calls.check_count(self, inputs))


def Fn(name: str, f: Callable[..., Any], n_out: int = 1) -> PureLayer:
    """Return a layer that pops one value for each parameter of `f`, and pushes what it returns.

    Raises ValueError unless the number of parameters is fixed: no defaults, `*args` or `**kwargs`.

    >>> layer = Fn("DivMod", lambda a, b: (a // b, a % b), n_out=2)
    >>> layer, layer((7, 2))
    (DivMod_in2_out2, (3, 1))
    """
    if not callable(f):
        raise TypeError(f"Fn takes a name and then a function, but its second argument is {f!r}.")
    n_in = 0
    for parameter in inspect.signature(f).parameters.values():
        has_default = parameter.default is not parameter.empty
        if parameter.kind is parameter.KEYWORD_ONLY and has_default:
            continue  # such as one that `functools.partial` has filled
        if has_default or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            kind = "default" if has_default else parameter.kind.description
            raise ValueError(
                f"Fn counts its function's parameters to find n_in, so it can't take the {kind} "
                f"argument `{parameter}`. Wrap the function: `lambda x: f(x)`."
            )
        n_in += 1
    return _Function(f, n_in, n_out, name)
