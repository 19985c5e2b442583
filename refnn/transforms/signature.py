"""A signature is what a trace knows of a tree: its structure, and the types of its arrays.

A variable in the tree counts as structure. So it stays itself, and is read where it is used.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from refnn import tree
from refnn.backends.keys import ByIdentity
from refnn.core.array import Array, Mutable, as_array
from refnn.core.dtypes import ArrayType
from refnn.core.errors import Unquoted
from refnn.core.typing import PyTree
from refnn.transforms.scalars import as_plain


class Signature(NamedTuple):
    """A tree of arrays without their data."""

    structure: tree.Structure
    types: tuple[ArrayType, ...]

    @classmethod
    def split(cls, values: PyTree) -> tuple[list[Array], Signature]:
        """Split a tree into its arrays and its signature."""
        leaves, structure = tree.flatten(values)
        if {*map(type, leaves)} - {Array}:
            leaves, structure = leave_unread(leaves, structure)
            leaves = [as_plain(as_array(x)) for x in leaves]
        return leaves, cls(structure, tuple([x.type for x in leaves]))

    def take(self, arrays: Iterator[Array]) -> PyTree:
        """Build a tree of this signature from the next of `arrays`."""
        return self.structure.unflatten(itertools.islice(arrays, len(self.types)))

    def __str__(self) -> str:
        return repr(self.structure.unflatten(map(Unquoted, self.types)))


class _Unread(ByIdentity):
    """Holds a variable in a tree's structure, by identity. Unflattening gives the variable back."""

    def __repr__(self) -> str:
        return type(self.value).__name__


tree.register_node(_Unread, lambda held: ((), held), lambda held, _: held.value)


def leave_unread(
    leaves: list[PyTree], structure: tree.Structure
) -> tuple[list[PyTree], tree.Structure]:
    """Move the variables of a flattened tree from its leaves into its structure."""
    if not any(isinstance(x, Mutable) for x in leaves):
        return leaves, structure
    return tree.flatten(
        structure.unflatten(_Unread(x) if isinstance(x, Mutable) else x for x in leaves)
    )
