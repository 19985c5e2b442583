"""Modules ask a store for parameters by name, and layers hold weights by position.

Both come down to a pure function of a tree, so either can be dressed as the other.
"""

import functools
from collections import Counter

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.dtypes import narrow
from refnn.core.typing import DTypeLike, Function, PyTree
from refnn.formats.encoded import from_entry
from refnn.formats.packed import is_packed
from refnn.modules.context import ABSENT, Store, get_parameter, get_state, set_state
from refnn.modules.errors import MissingRNGError
from refnn.modules.frame import current_frame
from refnn.modules.hooks import PARAMETER_GETTERS
from refnn.modules.introspection import current_name, get_current_state
from refnn.modules.keys import maybe_next_rng_key, next_rng_key
from refnn.modules.module import Module
from refnn.modules.transform import transform_with_state
from refnn.stack.base import Layer
from refnn.stack.bindings import Part, gather, scatter
from refnn.stack.branching import checked
from refnn.stack.checks import exactly
from refnn.stack.shapes import ShapeDtype, from_stack, signature
from refnn.stack.sharing import assembled
from refnn.tree.containers import DictKey, path_name


class _ModuleCode(Layer):
    def __init__(self, fn: Function, n_in: int, n_out: int) -> None:
        name = getattr(fn, "__name__", "")
        super().__init__(n_in, n_out, name if name.isidentifier() else "FromModule")
        self._fn = fn

    def init_weights_and_state(self, input_signature: PyTree) -> None:
        shapes = signature(exactly(self, input_signature))
        zeros = tree.map(lambda x: jnp.zeros(x.shape, narrow(x.dtype)), shapes)
        self.weights, self.state = transform_with_state(self._fn).init(self.rng, *zeros)

    def _as_made(self, part: Part, value: PyTree) -> PyTree:
        def unpacked(x: PyTree) -> PyTree:
            return ShapeDtype(from_entry(x).shape) if is_packed(x) else x

        return tree.map(unpacked, value, is_leaf=is_packed)

    def forward(self, inputs: PyTree) -> PyTree:
        # Variables go in unread, for the modules to read under their own policies.
        params, state = gather(self, "weights"), gather(self, "state")
        stack = exactly(self, inputs)
        try:
            rng = self.rng
        except MissingRNGError:  # in `to_module`; the modules will say so if they do draw
            rng = None
        outputs, new_state = transform_with_state(self._fn).apply(
            params or {}, state or {}, rng, *stack
        )
        if new_state:
            self.state = new_state
        return outputs


def from_module(fn: Function, n_in: int = 1, n_out: int = 1) -> Layer:
    """Make a layer of a function that builds and calls modules, and takes `n_in` arguments.

    Its weights and state are the `params` and `state` of `transform_with_state(fn)`, which `init`
    runs on zeros with the layer's key.

    >>> import refnn as hk
    >>> layer = from_module(lambda x: hk.Linear(2, with_bias=False)(x))
    >>> signature(layer.init(ShapeDtype((1, 3)))[0])
    {'linear': {'w': ShapeDtype{shape:(3, 2), dtype:float32}}}
    """
    return _ModuleCode(fn, n_in, n_out)


class StackLayer(Module):
    """The module that `to_module` makes."""

    def __init__(self, layer: Layer, name: str | None = None) -> None:
        super().__init__(name)
        self.layer = layer

    def __call__(self, *inputs: PyTree) -> PyTree:
        x = from_stack(inputs)
        weight_shapes, state = self.layer.weights_and_state_signature(signature(x))

        @functools.cache
        def initial() -> tuple[PyTree, PyTree]:
            return self.layer._init_anew(signature(x), next_rng_key())[:2]

        def parameter(index: int, name: str, like: ShapeDtype, of_module: bool) -> PyTree:
            def init(_: object, dtype: DTypeLike) -> Array:
                return jnp.asarray(tree.leaves(initial()[0])[index], dtype)

            if not of_module:
                return get_parameter(name, like.shape, like.dtype, init)
            # As with `lift`, creators and getters meet it once, in the module that asks for it.
            context, path = current_frame("to_module").context, current_name()
            if isinstance(context.params, Store) and context.params.get(path, name) is ABSENT:
                context.params.put(path, name, init(like.shape, like.dtype))
            if is_packed(entry := context.params.get(path, name)):
                return entry
            with PARAMETER_GETTERS.suspended():
                return get_parameter(name, like.shape)

        def stored_state() -> PyTree:
            return get_state("state", (), init=lambda *_: initial()[1])

        likes, structure = tree.flatten(weight_shapes)
        names, of_modules = _parameter_names(structure), _of_modules(self.layer, weight_shapes)
        weights = structure.unflatten(map(parameter, range(len(likes)), names, likes, of_modules))
        # A state with no arrays is kept out of the store, so that plain `transform` takes it.
        if tree.leaves(state) or "state" in get_current_state().get(current_name(), ()):
            state = stored_state()
        rng = maybe_next_rng_key()  # without one, `next_rng_key` explains, if a layer does draw
        outputs, state = self.layer._call_bound(
            x, weights, state, next_rng_key if rng is None else lambda: rng
        )
        if tree.leaves(state):
            stored_state()  # so that `init` returns the state from before this call
            set_state("state", state)
        return outputs


def to_module(layer: Layer, name: str | None = None) -> Module:
    """Make a module of a layer, inside a transformed function. Call it with the layer's inputs.

    Each weight is a parameter named by its place in the weights, so getters and policies reach
    it. The state is one entry. The layer's own weights and state are neither used nor changed.

    >>> import refnn as hk
    >>> from refnn import stack as tl
    >>> model = hk.transform(lambda x: to_module(tl.Serial(tl.Relu(), tl.Dense(2)), "net")(x))
    >>> list(model.init(hk.random.PRNGKey(0), jnp.ones((1, 3)))["net"])
    ['weights_1_0', 'weights_1_1']
    """
    return StackLayer(checked("to_module", layer), name)


def _parameter_names(structure: tree.Structure) -> list[str]:
    steps = [(DictKey("weights"), *path) for path in structure.paths()]
    names = [path_name(path).replace("/", "_") for path in steps]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Two weights would be the parameter {repeated[0]!r}. Rename one of them.")
    return names


def _of_modules(layer: Layer, weights: PyTree) -> list[bool]:
    """Say of each weight whether it is that of a `from_module`."""
    flags = {
        owner: [isinstance(owner, _ModuleCode)] * len(tree.leaves(own))
        for owner, own in scatter(layer, "weights", weights).items()
    }
    return tree.leaves(assembled(layer, "weights", flags))
