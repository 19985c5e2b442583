"""A file holds weights and state as flat lists, so it fits any nesting of the same layers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from refnn import checkpoint, tree
from refnn import numpy as jnp
from refnn.stack.bindings import first_uses, gather
from refnn.stack.calls import blaming, initial_values
from refnn.stack.errors import describe_stack
from refnn.stack.shapes import ShapeDtype, signature
from refnn.variables.variable import Variable

if TYPE_CHECKING:
    from refnn.stack.base import Layer

Path = str | os.PathLike[str]


def flatten_weights_and_state(weights: Any, state: Any) -> tuple[list[Any], list[Any]]:
    """Return the arrays of the weights and those of the state. A shared layer's appear once."""
    return tree.leaves(weights), tree.leaves(state)


def unflatten_weights_and_state(
    flat_weights: Sequence[Any],
    flat_state: Sequence[Any],
    weights_and_state_signature: tuple[Any, Any],
    weights_only: bool = False,
) -> tuple[Any, Any]:
    """Nest two flat lists as the signature is nested. With `weights_only` the state is None.

    The wrong number of arrays raises ValueError.
    """
    weights, state = map(tree.structure, weights_and_state_signature)
    return weights.unflatten(flat_weights), None if weights_only else state.unflatten(flat_state)


def save(layer: Layer, path: Path, weights_only: bool, input_signature: Any) -> None:
    weights, state = flatten_weights_and_state(gather(layer, "weights"), gather(layer, "state"))
    contents: dict[str, Any] = {"flat_weights": weights}
    if not weights_only:
        contents["flat_state"] = state
    if input_signature is not None:
        contents["input_signature"] = tree.map(_written, signature(input_signature))
    checkpoint.save(path, contents)


def load(layer: Layer, path: Path, weights_only: bool, input_signature: Any) -> None:
    contents = checkpoint.load(path)
    if not isinstance(contents, dict) or "flat_weights" not in contents:
        raise ValueError(f"{path} is no file of `save_to_file`. Read it with `checkpoint.load`.")
    weights, state = contents["flat_weights"], contents.get("flat_state", [])
    weights_only = weights_only or "flat_state" not in contents
    starts_anew = weights_only and input_signature is not None
    if input_signature is None:
        input_signature = tree.map(_read, contents.get("input_signature"))

    def misfit(like: tuple[Any, Any]) -> str | None:
        found = _misfit("weight", path, weights, tree.leaves(like[0]))
        if found or weights_only:
            return found
        found = _misfit("state array", path, state, tree.leaves(like[1]))
        return found and f"{found} To leave the state out, pass `weights_only=True`."

    # The arrays go into the layer as it is, or if they don't fit, into what `init` would make.
    like = gather(layer, "weights"), gather(layer, "state")
    is_blank = any(owner._lacks_weights() for owner in first_uses(layer))
    if input_signature is not None and (is_blank or starts_anew or misfit(like)):
        if weights_only:
            like = initial_values(layer, input_signature, None)
        else:
            like = layer.weights_and_state_signature(input_signature)

    with blaming(layer, "init_from_file", input_signature):
        if is_blank and input_signature is None:
            raise ValueError("Neither it nor the file has shapes yet. Pass an `input_signature`.")
        if cause := misfit(like):
            raise ValueError(cause)
    weights = _into_variables(tree.leaves(gather(layer, "weights")), weights)
    weights, state = unflatten_weights_and_state(weights, state, like, weights_only)
    layer.weights, layer.state = weights, like[1] if weights_only else state


def _misfit(what: str, path: Path, saved: list[Any], wanted: list[Any]) -> str | None:
    repair = "Build the model as it was when the file was saved."
    if len(saved) != len(wanted):
        return f"It has {len(wanted)} {what}s, but {path} has {len(saved)}. {repair}"
    for i, (found, like) in enumerate(zip(signature(saved), signature(wanted), strict=True)):
        if found.shape != like.shape:
            return (
                f"{what.capitalize()} {i} is {describe_stack(like)}, but in {path} it is "
                f"{describe_stack(found)}. {repair}"
            )
    return None


def _into_variables(present: list[Any], loaded: list[Any]) -> list[Any]:
    """Let the Variables among the weights take the values, since an optimizer may hold them."""
    if [x.shape for x in signature(present)] != [x.shape for x in signature(loaded)]:
        return loaded
    for old, new in zip(present, loaded, strict=True):
        if isinstance(old, Variable):
            old.assign(jnp.asarray(new, old.true_dtype))
    return [old if isinstance(old, Variable) else new for old, new in zip(present, loaded)]


def _written(x: ShapeDtype) -> str:
    return " ".join(map(str, [x.dtype, *x.shape]))


def _read(text: str) -> ShapeDtype:
    dtype, *sizes = text.split()
    return ShapeDtype(list(map(int, sizes)), dtype)
