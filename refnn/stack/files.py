"""Flat lists of weights and state, and files that hold them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from refnn import tree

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
