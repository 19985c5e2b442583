"""A file holds weights and state as flat lists, so it fits any nesting of the same layers."""
# mypy: disable-error-code="misc"

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from refnn import checkpoint, tree
from refnn import numpy as jnp
from refnn.checkpoint.files import file_name
from refnn.checkpoint.importers import trax
from refnn.checkpoint.importers.dispatch import load_any
from refnn.core.cell import Cell
from refnn.core.dtypes import accumulator, is_float, narrow
from refnn.core.typing import PyTree
from refnn.distribute.values import PerReplica
from refnn.stack import checks, nesting
from refnn.stack.bindings import Binding, binding, gather, scatter, store
from refnn.stack.errors import blame, describe_stack
from refnn.stack.shapes import ShapeDtype, as_stack, from_stack, signature
from refnn.variables.variable import Variable

if TYPE_CHECKING:
    from refnn.stack.base import Layer, Pair

Path = str | os.PathLike[str]


def flatten_weights_and_state(weights: PyTree, state: PyTree) -> tuple[list[PyTree], list[PyTree]]:
    """Return the arrays of the weights and those of the state. A shared layer's appear once."""
    return tree.leaves(weights), tree.leaves(state)


def unflatten_weights_and_state(
    flat_weights: Sequence[PyTree],
    flat_state: Sequence[PyTree],
    weights_and_state_signature: Pair,
    weights_only: bool = False,
) -> Pair:
    """Nest two flat lists as the signature is nested. With `weights_only` the state is None.

    The wrong number of arrays raises ValueError.
    """
    weights, state = map(tree.structure, weights_and_state_signature)
    return weights.unflatten(flat_weights), None if weights_only else state.unflatten(flat_state)


class Savable:
    """The part of `Layer` that files, `pickle` and `copy` use."""

    def save_to_file(
        self: Layer, file_name: Path, weights_only: bool = False, input_signature: PyTree = None
    ) -> None:
        """Write the weights, the state unless `weights_only`, and any signature to a checkpoint."""
        weights, state = flatten_weights_and_state(gather(self, "weights"), gather(self, "state"))
        contents: dict[str, PyTree] = {"flat_weights": weights}
        if not weights_only:
            contents["flat_state"] = state
        if input_signature is not None:
            contents["input_signature"] = tree.map(trax.as_text, signature(input_signature))
        checkpoint.save(file_name, contents)

    def init_from_file(
        self: Layer, file_name: Path, weights_only: bool = False, input_signature: PyTree = None
    ) -> Pair:
        """Take weights and state from a file of `save_to_file` or of Trax, and return both.

        A layer that hasn't been initialized needs a signature, from the file or from here. With
        `weights_only`, one from here also resets the state. Arrays that don't fit raise LayerError,
        and nothing changes.
        """
        _load(self, file_name, weights_only, input_signature)
        for layer in scatter(self, "weights", gather(self, "weights")):
            made = binding(layer).made
            binding(layer).made = checks.record(layer, made and made.inputs)
        return self.weights, self.state

    def __getstate__(self: Layer) -> tuple[PyTree, ...]:
        """A cell belongs to the trace that made it, so a copy makes its own for the values."""
        attributes = dict(vars(self))
        own, key = attributes.pop("_own_binding"), attributes.pop("_given_key")
        values = own.weights.get(), own.state.get(), own.made, key.get()
        return nesting.landings(self), attributes, values

    def __setstate__(self: Layer, copied: tuple[PyTree, ...]) -> None:
        _, attributes, (weights, state, made, key) = copied
        vars(self).update(attributes)
        self._given_key = Cell(key, "key")
        cells = Cell(weights, "weights"), Cell(state, "state")
        self._own_binding = Binding(*cells, self._own_key, made)
        nesting.make_room(self._nest_depth)  # this may be another process


def _load(layer: Layer, path: Path, weights_only: bool, input_signature: PyTree) -> None:
    kind, contents, _ = load_any(file_name(path), slots=False)
    if not trax.is_trax(contents):
        raise ValueError(
            f"{path} is no file of `save_to_file` or of Trax: this {kind} has no `flat_weights`. "
            "`refnn inspect` shows what it has."
        )
    weights, state = contents["flat_weights"], contents.get("flat_state", [])
    if any(isinstance(x, PerReplica) for x in weights):
        raise ValueError(
            f"{path} has weights whose replicas' copies differ. Restore them into the layer's "
            "mirrored variables, with `Checkpoint(flat_weights=tree.leaves(layer.weights))`."
        )
    weights_only = weights_only or "flat_state" not in contents
    starts_anew = weights_only and input_signature is not None
    if input_signature is None:
        input_signature = _signature(contents, layer.n_in)

    def misfit(like: Pair) -> str | None:
        found = _misfit("weight", path, weights, tree.leaves(like[0]))
        if found or weights_only or _only_rates(state, like[1]):
            return found
        found = _misfit("state array", path, state, tree.leaves(like[1]))
        return found and f"{found} To leave the state out, pass `weights_only=True`."

    # The arrays go into the layer as it is, or if they don't fit, into what `init` would make.
    like = gather(layer, "weights"), gather(layer, "state")
    is_blank = any(
        owner._has_values() and binding(owner).made is None and not tree.leaves(own)
        for owner, own in scatter(layer, "weights", like[0]).items()
    )
    if input_signature is not None and (is_blank or starts_anew or misfit(like)):
        if weights_only:
            like = layer._init_anew(input_signature, None)[:2]
        else:
            like = layer.weights_and_state_signature(input_signature)

    cause = misfit(like)
    if is_blank and input_signature is None:
        cause = "Neither it nor the file has shapes yet. Pass an `input_signature`."
    if cause:
        blame(ValueError(cause), layer, "init_from_file", input_signature)
    weights = list(map(_fitted, weights, tree.leaves(like[0])))
    state = state if weights_only else list(map(_fitted_state, state, tree.leaves(like[1])))
    weights = _into_variables(tree.leaves(gather(layer, "weights")), weights)
    weights, state = unflatten_weights_and_state(weights, state, like, weights_only)
    store(layer, weights=weights, state=like[1] if weights_only else state)


def _signature(contents: dict[str, PyTree], n_in: int) -> PyTree:
    saved = contents.get("input_signature")
    if "step" in contents and saved is not None:  # Trax's trainer saves the targets' too
        saved = from_stack(as_stack(saved)[:n_in])
    return signature(tree.map(lambda x: trax.from_text(x) if isinstance(x, str) else x, saved))


def _only_rates(saved: list[PyTree], wanted: PyTree) -> bool:
    """A Dropout's state is its rate, which a model that was rebuilt without any doesn't need."""
    rates = all(x.shape == () and is_float(x.dtype) for x in signature(saved))
    return rates and not tree.leaves(wanted)


def _is_traxs_shape(found: ShapeDtype, like: ShapeDtype) -> bool:
    """Trax's table of positions used to be `[1, max_len, d]`, and a lone filter's bias is 0-d."""
    is_old_table = len(like.shape) == 2 and found.shape == (1, *like.shape)
    return is_old_table or (found.shape, like.shape) == ((), (1,))


def _fitted(saved: PyTree, wanted: PyTree) -> PyTree:
    """Besides tables, Trax saved some arrays in 64 bits that JAX then used in 32."""
    found, like = signature((saved, wanted))
    if _is_traxs_shape(found, like):
        saved = jnp.reshape(saved, like.shape)
    narrowed = found.dtype != like.dtype == narrow(found.dtype)
    return saved.astype(like.dtype) if narrowed else saved


def _fitted_state(saved: PyTree, wanted: PyTree) -> PyTree:
    """Running averages are kept in float32, although a file may have them in 16 bits."""
    saved, like = _fitted(saved, wanted), signature(wanted)
    widens = accumulator(signature(saved).dtype) == like.dtype
    return jnp.asarray(saved, like.dtype) if widens else saved


def _misfit(what: str, path: Path, saved: list[PyTree], wanted: list[PyTree]) -> str | None:
    repair = "Build the model as it was when the file was saved."
    if len(saved) != len(wanted):
        return f"It has {len(wanted)} {what}s, but {path} has {len(saved)}. {repair}"
    for i, (found, like) in enumerate(zip(signature(saved), signature(wanted), strict=True)):
        if found.shape != like.shape and not _is_traxs_shape(found, like):
            return (
                f"{what.capitalize()} {i} is {describe_stack(like)}, but in {path} it is "
                f"{describe_stack(found)}. {repair}"
            )
    return None


def _into_variables(present: list[PyTree], loaded: list[PyTree]) -> list[PyTree]:
    """Let the Variables among the weights take the values, since an optimizer may hold them."""
    if [x.shape for x in signature(present)] != [x.shape for x in signature(loaded)]:
        return loaded
    for old, new in zip(present, loaded, strict=True):
        if isinstance(old, Variable):
            old.assign(jnp.asarray(new, old.true_dtype))
    return [old if isinstance(old, Variable) else new for old, new in zip(present, loaded)]
