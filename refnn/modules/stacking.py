"""A stack of like layers is a scan over their parameters.

The layer is transformed on its own, and the parameters of all its copies are lifted as arrays
with a leading axis of layers. So the layer is traced once, however deep the stack.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Protocol

from refnn import numpy as jnp
from refnn import random, tree
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import Function, PyTree
from refnn.modules.bundles import Bundles, Params, State
from refnn.modules.errors import describe
from refnn.modules.frame import current_frame
from refnn.modules.keys import maybe_next_rng_key
from refnn.modules.lifting import lift_with_state, transparent_lift_with_state
from refnn.modules.transform import transform_with_state
from refnn.transforms.control.bodies import check_carry
from refnn.transforms.control.scan import scan

_Row = tuple[Params, State, Array | None, PyTree]  # a layer's entries, key and inputs


class LayerStackTransparencyMapping(Protocol):
    """Gives each layer of a stack paths of its own, such as a Python loop would."""

    def stacked_to_flat(self, stacked_module_name: str, scan_idx: int) -> str:
        """The path, in layer `scan_idx`, of a module that the layer function builds."""

    def flat_to_stacked(self, unstacked_module_name: str) -> tuple[str, int] | None:
        """The inverse of `stacked_to_flat`, or None for a path that is no part of the stack."""


def layer_stack(
    num_layers: int,
    with_per_layer_inputs: bool = False,
    unroll: int = 1,
    pass_reverse_to_layer_fn: bool = False,
    transparent: bool = False,
    transparency_map: LayerStackTransparencyMapping | None = None,
    name: str | None = None,
) -> Callable[[Function], Function]:
    """Return a decorator that repeats a function, with new parameters and state for each layer.

    The function returns its arguments' next values, of the same shapes and dtypes (else
    TypeError), and can't take `*args` (ValueError). `with_per_layer_inputs` makes it
    `x, out = f(x, *inputs)` instead; the stack's `inputs` and `out` have a row for each layer.
    The stack takes `reverse=True` to run its last layer first, and with `pass_reverse_to_layer_fn`
    passes that on. A `transparency_map` files each layer apart. `unroll` is ignored.

    >>> import refnn as hk
    >>> model = hk.transform(hk.layer_stack(5, name="tower")(lambda x: hk.Linear(2)(x)))
    >>> model.init(0, jnp.ones(2))["tower/linear"]["w"].shape
    (5, 2, 2)
    """
    if transparent and transparency_map is None:
        raise ValueError("layer_stack needs a transparency_map to be transparent.")
    if num_layers < 0:
        raise ValueError(f"layer_stack needs zero or more layers, not {num_layers}.")
    name = name or f"__layer_stack_{'with' if with_per_layer_inputs else 'no'}_per_layer"

    def run(
        layer: Function, x: PyTree, inputs: tuple[PyTree, ...], reverse: bool
    ) -> tuple[PyTree, PyTree]:
        options = {"reverse": reverse} if pass_reverse_to_layer_fn else {}
        return _Stack(layer, num_layers, name, transparency_map).run(x, inputs, reverse, options)

    def with_inputs(f: Function) -> Function:
        @functools.wraps(f, updated=())
        def stacked(x: PyTree, *inputs: PyTree, reverse: bool = False) -> PyTree:
            return run(f, x, inputs, reverse)

        return stacked

    def without_inputs(f: Function) -> Function:
        parameters = list(inspect.signature(f).parameters.values())
        if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
            raise ValueError(
                "layer_stack can't repeat a function of `*args`. Name each of its arguments."
            )

        @functools.wraps(f, updated=())
        def stacked(*args: PyTree, reverse: bool = False) -> PyTree:
            if len(args) == 1:
                return run(lambda x, **options: (f(x, **options), None), args[0], (), reverse)[0]
            return run(lambda xs, **options: (f(*xs, **options), None), args, (), reverse)[0]

        return stacked

    return with_inputs if with_per_layer_inputs else without_inputs


class _Stack:
    """Repeats `x, out = layer(x, *inputs)`."""

    def __init__(
        self, layer: Function, count: int, name: str, paths: LayerStackTransparencyMapping | None
    ) -> None:
        self._layer = transform_with_state(layer)
        self._count, self._name, self._paths = count, name, paths

    def run(
        self, x: PyTree, inputs: PyTree, reverse: bool, options: dict[str, bool]
    ) -> tuple[PyTree, PyTree]:
        current_frame("layer_stack")
        for leaf in tree.leaves(inputs):
            if jnp.shape(leaf)[:1] != (self._count,):
                raise ShapeError(
                    f"A per-layer input needs a first axis of {self._count}, one row for each "
                    f"layer, but this is {describe(leaf)}. Close over a value that layers share."
                )
        if self._paths is None:
            lifted, updater = lift_with_state(self._init, allow_reuse=True, name=self._name)
        else:
            lifted, updater = transparent_lift_with_state(self._init, allow_reuse=True)

        step = functools.partial(self._apply, options)
        try:
            params, state = map(self._stacked, lifted(maybe_next_rng_key(), x, inputs))
            key = maybe_next_rng_key()
            keys = None if key is None else random.split(key, self._count)
            x, (outs, state) = scan(step, x, (params, state, keys, inputs), self._count, reverse)
        except Exception:
            updater.ignore_update()  # The caller may catch this and go on.
            raise
        updater.update(self._filed(state))
        return x, outs

    def _init(self, key: Array | None, x: PyTree, inputs: PyTree) -> tuple[Params, State]:
        """Initialize each layer, and run it for the next one's input."""

        def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            x, key = carry
            for_init, key, for_apply = [None] * 3 if key is None else random.split(key, 3)
            params, state = self._layer.init(for_init, x, *inputs)
            x, _ = self._apply({}, x, (params, state, for_apply, inputs))
            return (x, key), (params, state)

        _, (params, state) = scan(step, (x, key), inputs, self._count)
        return self._filed(params), self._filed(state)

    def _apply(self, options: dict[str, bool], x: PyTree, own: _Row) -> tuple[PyTree, PyTree]:
        params, state, key, inputs = own
        result, state = self._layer.apply(params, state, key, x, *inputs, **options)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ShapeError(
                f"With per-layer inputs a layer must return (x, output), not {describe(result)}. "
                "The output may be None."
            )
        check_carry("layer_stack", x, result[0])
        return result[0], (result[1], state)

    def _filed(self, stacked: Params) -> Params:
        """Return the entries as the outer context holds them."""
        if self._paths is None:
            return stacked
        flat: Bundles = {}
        for inner_path, bundle in stacked.items():
            for i in range(self._count):
                path = self._paths.stacked_to_flat(inner_path, i)
                if path in flat:
                    raise ValueError(
                        f"The transparency_map gives {path!r} to layer {i} of {inner_path!r}, but "
                        "has given it before. Each module of each layer needs a path of its own."
                    )
                flat[path] = tree.map(operator.itemgetter(i), bundle)
        return flat

    def _stacked(self, filed: Params) -> Params:
        """Undo `_filed`."""
        if self._paths is None:
            return filed
        layers: list[Bundles] = [{} for _ in range(self._count)]
        for path, bundle in filed.items():
            if place := self._paths.flat_to_stacked(path):
                inner = layers[place[1]].setdefault(place[0], {})
                if not inner.keys().isdisjoint(bundle):
                    raise ValueError(
                        f"The transparency_map takes {path!r} and another path to {place}. Return "
                        "None for a path that is no part of the stack."
                    )
                inner.update(bundle)
        return tree.map(lambda *rows: jnp.stack(rows), *layers) if layers else {}
