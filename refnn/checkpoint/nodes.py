"""A checkpoint finds a value by its place: the keys, fields and positions that lead to it.

It needs no more of a container than its children by key, so a file never has to name a class.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from refnn import tree
from refnn.tree import SequenceKey, Tree
from refnn.tree.containers import label_of

MAX_DEPTH = 64  # containers within containers; real models need about six

Place = tuple[Any, ...]


class Node(NamedTuple):
    """One container, taken apart."""

    children: dict[Any, Any]
    named: bool  # whether the keys are more than positions
    join: Callable[[list[Any]], Any]  # makes the same kind of container around other children


def split(value: Any, place: Place) -> Node | None:
    """Take a container apart, or return None for a leaf. Here None is a leaf too."""
    if value is None:
        return None
    if type(value) is dict:  # unlike `tree`, keep the order, and allow keys that don't sort
        node = Node(value, True, lambda children: dict(zip(value, children)))
    else:
        visits = itertools.count()
        children, structure = tree.flatten(value, is_leaf=lambda _: next(visits) > 0)
        paths = structure.paths()
        if paths == [()]:
            return None
        keys = [label_of(step) for (step,) in paths]
        named = isinstance(value, Mapping) or hasattr(value, "_fields")
        if any(not isinstance(step, SequenceKey) for (step,) in paths):
            named = True
        elif named and children:  # a registered mapping, whose children have positions only
            keys = _mapping_keys(value, children)
        node = Node(dict(zip(keys, children)), named, structure.unflatten)
    if len(place) >= MAX_DEPTH:
        raise ValueError(
            f"A checkpoint holds at most {MAX_DEPTH} levels of containers, and the tree has more "
            f"under {label(place[:4])}. Does it contain itself?"
        )
    return node


def _mapping_keys(mapping: Mapping[Any, Any], children: list[Any]) -> list[Any]:
    for keys in sorted(mapping, key=lambda key: (isinstance(key, str), key)), list(mapping):
        if [id(mapping[key]) for key in keys] == [id(child) for child in children]:
            return keys
    return list(range(len(children)))


def places(value: Tree, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield each leaf after its place.

    >>> list(places({"a": [1, None], "b": {}}))
    [(('a', 0), 1), (('a', 1), None)]
    """
    node = split(value, place)
    if node is None:
        yield place, value
    else:
        for key, child in node.children.items():
            yield from places(child, (*place, key))


def rebuild(value: Tree, leaf: Callable[[Place, Any], Any], place: Place = ()) -> Tree:
    """Return the same containers, around `leaf(place, old leaf)`."""
    node = split(value, place)
    if node is None:
        return leaf(place, value)
    return node.join([rebuild(child, leaf, (*place, key)) for key, child in node.children.items()])


def label(place: Place) -> str:
    """Spell a place for people: `mlp/~/linear_0/w`."""
    return "/".join(map(str, place)) if place else "(root)"
