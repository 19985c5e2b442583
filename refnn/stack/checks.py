"""Weights and state must have the structure and the shapes that `init` makes.

Broadcasting would accept many others, and compute something else. So they are checked when they
are set, if `init` has run, and before each call. The state may differ where `forward` makes it so.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from refnn import tree
from refnn.core.dtypes import Shape
from refnn.core.typing import PyTree
from refnn.random.keys import PRNGKey
from refnn.stack import errors
from refnn.stack.bindings import Part, binding, bound, gather, scatter
from refnn.stack.machine import Stack
from refnn.stack.shapes import ShapeDtype, abstract, as_stack, signature
from refnn.transforms.abstract import eval_shape
from refnn.tree.containers import path_name

if TYPE_CHECKING:
    from refnn.stack.base import Layer

Layout = dict[tree.Path, Shape]  # so a list does for a tuple


class Made(NamedTuple):
    """What `init` made, and for which inputs, if that is known."""

    weights: Layout
    state: Layout
    inputs: PyTree


# The calls that were found to fit, although `init` had made other shapes or none.
_accepted: weakref.WeakKeyDictionary[Layer, set[str]] = weakref.WeakKeyDictionary()


def exactly(layer: Layer, inputs: PyTree) -> Stack:
    """Return the inputs as a stack, which must hold just what the layer takes."""
    stack = as_stack(inputs)
    if len(stack) != layer.n_in:
        raise errors.miscount(layer, inputs)
    return stack


def record(layer: Layer, inputs: PyTree) -> Made:
    """Note the shapes that a layer holds now."""
    shapes = tree.map(lambda x: ShapeDtype(x.shape, x.dtype) if hasattr(x, "dtype") else x, inputs)
    return Made(_layout(gather(layer, "weights")), _layout(gather(layer, "state")), shapes)


def check_assignment(root: Layer, part: Part, whole: PyTree) -> None:
    """Raise StructureError unless each layer's share of the tree fits it.

    Trax's programs may clear weights, or park any one array there. Only a call refuses those.
    """
    for layer, value in scatter(root, part, whole).items():
        made = binding(layer).made
        is_bare = made is not None and made.weights.keys() == _layout(value).keys() == {()}
        if part == "weights" and (is_bare or not tree.leaves(value)):
            continue
        if made is None and part == "weights" and (inputs := layer._signature_for(value)):
            made = _would_make(layer, inputs)
        if made and layer._has_values() and (cause := _misfit(layer, part, value, made)):
            raise errors.structure_error(root, layer, part, cause)


def check_call(layer: Layer, inputs: PyTree, weights: PyTree, state: PyTree) -> None:
    """Raise ValueError unless the values are like those that `init` made, or would make now."""
    made, found = binding(layer).made, (_layout(weights), _layout(state))
    if made is not None and found == made[:2]:
        return
    call = repr((found, _layout(inputs)))
    if call in _accepted.setdefault(layer, set()):
        return
    if made is None and not found[1]:
        state = None  # some layers need none, and `forward` will fail if this one does

    def misfit(made: Made) -> str | None:
        of_state = None if state is None else _misfit(layer, "state", state, made)
        return _misfit(layer, "weights", weights, made) or of_state

    cause = made and misfit(made)
    if (made is None or cause) and (anew := _would_make(layer, inputs)):
        cause = misfit(anew) and (cause or misfit(anew))
    if cause:
        raise ValueError(cause)
    _accepted[layer].add(call)


def _misfit(layer: Layer, part: Part, value: PyTree, made: Made) -> str | None:
    found, wanted = _layout(layer._as_made(part, value)), getattr(made, part)
    if found == wanted:
        return None
    is_free = part == "state" and not layer._state_is_fixed
    if is_free and (_ranks(found) == _ranks(wanted) or _reshapes_state(layer, made)):
        return None
    if not found:
        return f"{layer._shown()} has no {part}. Call `init(signature(inputs))` first."
    return (
        f"The {part} of {layer._shown()} must be like what `init` makes, {_describe(wanted)}, but "
        f"it was given {_describe(found)}. Keep the order and the structure that `init` returns."
    )


def _reshapes_state(layer: Layer, made: Made) -> bool:
    def after_a_call(inputs: PyTree) -> None:
        layer.init_weights_and_state(signature(inputs))
        layer.forward(inputs)

    after = _dry_run(layer, after_a_call, made.inputs)
    return after is None or _ranks(after.state) != _ranks(made.state)


def _would_make(layer: Layer, inputs: PyTree) -> Made | None:
    return _dry_run(layer, lambda x: layer.init_weights_and_state(signature(x)), inputs)


def _dry_run(layer: Layer, method: Callable[[PyTree], None], inputs: PyTree) -> Made | None:
    """Return what a method leaves in the layer, from shapes alone. None if that can't be told."""
    found = []

    def run(inputs: PyTree) -> None:
        with bound(layer, gather(layer, "weights"), gather(layer, "state"), lambda: PRNGKey(0)):
            method(inputs)
            found.append(record(layer, inputs))

    try:
        eval_shape(run, abstract(inputs))
    except Exception:  # it may need values; and if the inputs are at fault, `forward` will say so
        return None
    return found[0]


def _layout(values: PyTree) -> Layout:
    leaves, structure = tree.flatten(values)
    return {path: getattr(x, "shape", ()) for path, x in zip(structure.paths(), leaves)}


def _ranks(layout: Layout) -> dict[tree.Path, int]:
    return {path: len(shape) for path, shape in layout.items()}


def _describe(layout: Layout) -> str:
    places = [f"{shape} at {path_name(p)}" if p else f"{shape}" for p, shape in layout.items()]
    return f"shape{'s' * (len(places) > 1)} {' and '.join(places)}" if places else "no arrays"
