"""Params and state are trees of arrays, and any leaf may be a Variable instead.

A module reads it where it would have used the array, so tapes, object optimizers and views work
on a model that was written as a pure function.
"""

from collections.abc import Callable
from typing import Any

from refnn import tree as trees
from refnn.core.typing import PyTree
from refnn.tree.containers import path_name
from refnn.variables.operands import Value
from refnn.variables.variable import Variable


def from_tree(
    tree: PyTree, wrap: Callable[[Variable], Variable] | None = None, **options: Any
) -> PyTree:
    """Return `tree` with each leaf as a Variable named by its path, passed through `wrap`.

    `options`, such as `trainable=False`, go to `Variable`. A leaf that is one already is kept.

    >>> from_tree({"linear": {"b": 0.5}})
    {'linear': {'b': <Variable 'linear/b:0' shape=() dtype=float32, numpy=0.5>}}
    """

    def convert(path: trees.Path, leaf: Value) -> Variable:
        if not isinstance(leaf, Variable):
            leaf = Variable(leaf, name=path_name(path), **options)
        return leaf if wrap is None else wrap(leaf)

    return trees.map_with_path(convert, tree)


def to_tree(tree: PyTree) -> PyTree:
    """Return `tree` with each Variable replaced by its latent value, whatever scope is in force."""
    return trees.map(lambda leaf: leaf.stored() if isinstance(leaf, Variable) else leaf, tree)
