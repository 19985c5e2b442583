"""Trees: nested tuples, lists and dicts whose leaves are arrays, or anything else.

Every transformation works on flat lists of arrays. `flatten` splits a tree into such a list and
a structure, and `unflatten` joins them again. `None` is a tree with no leaves, and a dict's leaves
come in the order of its sorted keys.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from refnn.tree.containers import DictKey as DictKey
from refnn.tree.containers import GetAttrKey as GetAttrKey
from refnn.tree.containers import Path as Path
from refnn.tree.containers import SequenceKey as SequenceKey
from refnn.tree.containers import register_dataclass, register_node
from refnn.tree.structures import IsLeaf, flatten
from refnn.tree.structures import Structure as Structure
from refnn.tree.structures import Tree as Tree

__all__ = [
    "flatten",
    "leaves",
    "map",
    "map_with_path",
    "reduce",
    "register_dataclass",
    "register_node",
    "structure",
    "unflatten",
]


def unflatten(treedef: Structure, leaves: Iterable[Any]) -> Tree:
    """Undo `flatten`. The wrong number of leaves raises ValueError."""
    if not isinstance(treedef, Structure):
        raise TypeError("unflatten takes the structure first: unflatten(structure, leaves).")
    return treedef.unflatten(leaves)


def leaves(tree: Tree, is_leaf: IsLeaf = None) -> list[Any]:
    """List the leaves of a tree."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Tree, is_leaf: IsLeaf = None) -> Structure:
    """Return the structure of a tree."""
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """Apply `f` to each leaf, and to whatever the other trees hold in the same place.

    A tree in `rest` that doesn't begin with the structure of the first raises ValueError.

    >>> map(lambda x, y: x + y, {"a": [1, 2]}, {"a": [10, 20]})
    {'a': [11, 22]}
    """
    if not callable(f):
        raise TypeError("map takes the function first: map(f, tree).")
    found, treedef = flatten(tree, is_leaf)
    others = [treedef.flatten_up_to(other) for other in rest]
    return treedef.unflatten([f(*row) for row in zip(found, *others)])


def map_with_path(f: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """Like `map`, but `f` first gets the leaf's path: keys that have `key`, `idx` or `name`.

    >>> map_with_path(lambda path, x: path[-1].key != "b", {"w": 1.0, "b": 0.0})
    {'b': False, 'w': True}
    """
    paths = iter(structure(tree, is_leaf).paths())
    return map(lambda *row: f(next(paths), *row), tree, *rest, is_leaf=is_leaf)


def reduce(
    function: Callable[[Any, Any], Any], tree: Tree, initializer: Any = ..., is_leaf: IsLeaf = None
) -> Any:
    """Fold `function` over the leaves, from the left."""
    start = () if initializer is ... else (initializer,)
    return functools.reduce(function, leaves(tree, is_leaf), *start)
