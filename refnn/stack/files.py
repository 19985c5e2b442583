"""A file holds weights and state as flat lists, so it fits any nesting of the same layers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from refnn import checkpoint, tree
from refnn import numpy as jnp
from refnn.checkpoint.files import file_name
from refnn.checkpoint.importers import trax
from refnn.checkpoint.importers.dispatch import load_any
from refnn.core.dtypes import is_float, narrow
from refnn.stack.bindings import first_uses, gather
from refnn.stack.calls import blaming, initial_values
from refnn.stack.errors import describe_stack
from refnn.stack.shapes import ShapeDtype, as_stack, from_stack, signature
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
        contents["input_signature"] = tree.map(trax.as_text, signature(input_signature))
    checkpoint.save(path, contents)


def load(layer: Layer, path: Path, weights_only: bool, input_signature: Any) -> None:
    kind, contents, _ = load_any(file_name(path), slots=False)
    if not trax.is_trax(contents):
        raise ValueError(
            f"{path} is no file of `save_to_file` or of Trax: this {kind} has no `flat_weights`. "
            "`refnn inspect` shows what it has."
        )
    weights, state = contents["flat_weights"], contents.get("flat_state", [])
    weights_only = weights_only or "flat_state" not in contents
    starts_anew = weights_only and input_signature is not None
    if input_signature is None:
        input_signature = _signature(contents, layer.n_in)

    def misfit(like: tuple[Any, Any]) -> str | None:
        found = _misfit("weight", path, weights, tree.leaves(like[0]))
        if found or weights_only or _only_rates(state, like[1]):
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
    weights = list(map(_fitted, weights, tree.leaves(like[0])))
    state = state if weights_only else list(map(_fitted, state, tree.leaves(like[1])))
    weights = _into_variables(tree.leaves(gather(layer, "weights")), weights)
    weights, state = unflatten_weights_and_state(weights, state, like, weights_only)
    layer.weights, layer.state = weights, like[1] if weights_only else state


def _signature(contents: dict[str, Any], n_in: int) -> Any:
    saved = contents.get("input_signature")
    if "step" in contents and saved is not None:  # Trax's trainer saves the targets' too
        saved = from_stack(as_stack(saved)[:n_in])
    return signature(tree.map(lambda x: trax.from_text(x) if isinstance(x, str) else x, saved))


def _only_rates(saved: list[Any], wanted: Any) -> bool:
    """A Dropout's state is its rate, which a model that was rebuilt without any doesn't need."""
    rates = all(x.shape == () and is_float(x.dtype) for x in signature(saved))
    return rates and not tree.leaves(wanted)


def _is_old_table(found: ShapeDtype, like: ShapeDtype) -> bool:
    """Trax used to give a table of positions a batch axis: `[1, max_len, d]`."""
    return len(like.shape) == 2 and found.shape == (1, *like.shape)


def _fitted(saved: Any, wanted: Any) -> Any:
    """Besides tables, Trax saved some arrays in 64 bits that JAX then used in 32."""
    found, like = signature((saved, wanted))
    if _is_old_table(found, like):
        saved = saved[0]
    narrowed = found.dtype != like.dtype == narrow(found.dtype)
    return saved.astype(like.dtype) if narrowed else saved


def _misfit(what: str, path: Path, saved: list[Any], wanted: list[Any]) -> str | None:
    repair = "Build the model as it was when the file was saved."
    if len(saved) != len(wanted):
        return f"It has {len(wanted)} {what}s, but {path} has {len(saved)}. {repair}"
    for i, (found, like) in enumerate(zip(signature(saved), signature(wanted), strict=True)):
        if found.shape != like.shape and not _is_old_table(found, like):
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
