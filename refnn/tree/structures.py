"""A structure is a tree without its leaves."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from refnn.tree.containers import CONTAINERS, Container, Path, container_of

Tree = Any
IsLeaf = Callable[[Any], bool] | None

# An outline is None for a leaf, and otherwise (container, static data, the children's outlines).
# Plain tuples hash and compare at C speed, which `jit` relies on.
Outline = tuple[Container, Any, tuple[Any, ...]] | None


@dataclasses.dataclass(unsafe_hash=True, slots=True)
class Structure:
    """A tree without its leaves. Structures compare and hash by value."""

    _outline: Outline
    num_leaves: int

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """Build a tree of this structure around `leaves`."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"{self} takes {self.num_leaves} leaves, not {len(leaves)}.")
        return _build([self._outline], iter(leaves))[0]

    def flatten_up_to(self, tree: Tree) -> list[Any]:
        """List the subtrees of `tree` that stand where this structure has leaves."""
        found: list[Any] = []
        _match(self._outline, tree, found, ())
        return found

    def paths(self) -> list[Path]:
        """List the way from the root to each leaf."""
        return list(_paths(self._outline, ()))

    def static_data(self) -> list[object]:
        """List what each node holds besides its children, such as a dict's keys."""
        found, outlines = [], [self._outline]
        for outline in outlines:  # which grows on the way
            if outline is not None:
                found.append(outline[1])
                outlines += outline[2]
        return found

    def __repr__(self) -> str:
        return f"Structure({_show(self._outline)})"


# Every transformation runs these two, so they take a node's children at once, not a call for each.


def _collect(nodes: Iterable[Any], found: list[Any], is_leaf: IsLeaf) -> tuple[Outline, ...]:
    outlines: list[Outline] = []
    for node in nodes:
        container = CONTAINERS.get(cls := type(node))
        if container is None and tuple in cls.__mro__:
            container = container_of(node)
        if container is None or (is_leaf and is_leaf(node)):
            found.append(node)
            outlines.append(None)
        else:
            children, data = container.split(node)
            outlines.append((container, data, _collect(children, found, is_leaf)))
    return tuple(outlines)


def _build(outlines: Iterable[Outline], leaves: Iterator[Any]) -> list[Tree]:
    nodes = []
    for outline in outlines:
        if outline is None:
            nodes.append(next(leaves))
        else:
            container, data, children = outline
            built = _build(children, leaves) if any(children) else islice(leaves, len(children))
            nodes.append(container.join(data, built))
    return nodes


def _match(outline: Outline, node: Any, found: list[Any], trail: tuple[Any, ...]) -> None:
    if outline is None:
        found.append(node)
        return
    container, data, outlines = outline
    if container_of(node) is container:
        children, node_data = container.split(node)
        children = list(children)
        if node_data == data and len(children) == len(outlines):
            if not any(outlines):  # all leaves
                found += children
                return
            for i, child in enumerate(children):
                _match(outlines[i], child, found, (*trail, (container, data, i)))
            return
    place = "".join(str(step.key(static, i)) for step, static, i in trail) or "the root"
    raise ValueError(
        f"The trees must have the same structure, but at {place} one has {_show(outline)} and "
        f"the other {_show(flatten(node)[1]._outline)}."
    )


def _paths(outline: Outline, path: Path) -> Iterator[Path]:
    if outline is None:
        yield path
        return
    container, data, children = outline
    for i, child in enumerate(children):
        yield from _paths(child, (*path, container.key(data, i)))


def _show(outline: Outline) -> str:
    if outline is None:
        return "*"
    container, data, children = outline
    parts = [_show(child) for child in children]
    cls = container.nodetype
    if cls is dict:
        return f"{{{', '.join(f'{key!r}: {part}' for key, part in zip(data, parts))}}}"
    inside = ", ".join(parts)
    if cls is None:
        return f"{data.__name__}({inside})"
    plain = {type(None): "None", list: f"[{inside}]", tuple: f"({inside}{',' * (len(parts) == 1)})"}
    return plain.get(cls) or f"{cls.__name__}[{data!r}]({inside})"


def flatten(tree: Tree, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """Split a tree into its leaves and its structure. `is_leaf` stops the descent at a node.

    >>> flatten({"b": 1, "a": (2, None)})
    ([2, 1], Structure({'a': (*, None), 'b': *}))
    """
    found: list[Any] = []
    try:
        return found, Structure(_collect([tree], found, is_leaf)[0], len(found))
    except RecursionError:
        raise ValueError(
            "This tree contains itself, or is nested deeper than Python's recursion limit allows."
        ) from None
