"""Outside `run`, a value that differs between replicas is a PerReplica: a tree node, no more."""

from collections.abc import Iterable, Sequence

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.tree import Tree


class PerReplica:
    """One value for each replica, in the tuple `values`."""

    def __init__(self, values: Iterable[Tree]) -> None:
        self.values = tuple(values)

    def __repr__(self) -> str:
        return f"PerReplica({', '.join(map(repr, self.values))})"


tree.register_node(PerReplica, lambda x: (x.values, None), lambda _, values: PerReplica(values))


def _is_node(value: object) -> bool:
    return isinstance(value, PerReplica)


def is_per_replica(values: Tree) -> bool:
    """Say whether a tree has a PerReplica at each leaf."""
    return all(map(_is_node, tree.leaves(values, is_leaf=_is_node)))


def pack(trees: Sequence[Tree]) -> Tree:
    """Turn a tree for each replica into one tree, with a PerReplica at each leaf."""
    structures = [tree.structure(x) for x in trees]
    if any(structure != structures[0] for structure in structures):
        raise ValueError(
            f"The replicas' results must have one structure, but have {structures}. Return the "
            "same containers from each, with None in the same places."
        )
    return tree.map(lambda *leaves: PerReplica(leaves), *trees)


def unpack(values: Tree, count: int) -> list[Tree]:
    """Undo `pack`. Whatever holds no PerReplica goes to each of `count` replicas as it is."""
    leaves, structure = tree.flatten(values, is_leaf=_is_node)
    shared = [not _is_node(leaf) for leaf in leaves]
    if all(shared):
        return [values] * count
    rows = [(leaf,) * count if same else leaf.values for leaf, same in zip(leaves, shared)]
    for row in rows:
        if len(row) != count:
            raise ValueError(
                f"This value is for {len(row)} replicas, but the strategy has {count}. Use the "
                "strategy that made it."
            )
    return [structure.unflatten(column) for column in zip(*rows)]


def combine(op: str, values: Sequence[ArrayLike]) -> Array:
    """Return the "sum" or the "mean" of the replicas' arrays, element by element."""
    arrays = [jnp.asarray(value) for value in values]
    if any(x.shape != arrays[0].shape for x in arrays):
        raise ShapeError(
            f"The replicas' values have the shapes {[x.shape for x in arrays]}, so they have no "
            f"elementwise {op}. To reduce over a batch that was split unevenly, pass axis=0."
        )
    return (jnp.sum if op == "sum" else jnp.mean)(jnp.stack(arrays), 0)


def add_up(trees: Sequence[Tree]) -> Tree:
    """Sum a tree for each replica. None counts as zero, and stays None where all have it."""

    def add(*leaves: ArrayLike | None) -> ArrayLike | None:
        present = [leaf for leaf in leaves if leaf is not None]
        return combine("sum", present) if len(present) > 1 else next(iter(present), None)

    return tree.map(add, *trees, is_leaf=lambda x: x is None)
