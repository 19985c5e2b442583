"""A structure is a tree without its leaves."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from refnn.tree.containers import CONTAINERS, NAMED_TUPLE, Container, Path, container_of

Tree = Any
IsLeaf = Callable[[Any], bool] | None

# An outline is None for a leaf, and otherwise (container, static data, the children's outlines).
# Plain tuples hash and compare at C speed, which `jit` relies on.
Outline = tuple[Container, Any, tuple[Any, ...]] | None

_DICT = CONTAINERS[dict]

TOO_DEEP = "This tree contains itself, or is nested deeper than Python's recursion limit allows."


@dataclasses.dataclass(unsafe_hash=True, slots=True)
class Structure:
    """A tree without its leaves. Structures compare and hash by value."""

    _outline: Outline
    num_leaves: int

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """Build a tree of this structure around `leaves`."""
        return _build(self._outline, iter(self._counted(leaves)))

    def flatten_up_to(self, tree: Tree) -> list[Any]:
        """List the subtrees of `tree` that stand where this structure has leaves."""
        found: list[Any] = []
        _match(self._outline, tree, found, ())
        return found

    def paths(self) -> list[Path]:
        """List the way from the root to each leaf, by position through a registered node."""
        return list(_paths(self._outline, ()))

    def static_data(self) -> list[object]:
        """List what each node holds besides its children, such as a dict's keys."""
        found, outlines = [], [self._outline]
        for outline in outlines:  # which grows on the way
            if outline is not None:
                found.append(outline[1])
                outlines += outline[2]
        return found

    @property
    def num_nodes(self) -> int:
        """How many containers and leaves there are."""
        return len(self.static_data()) + self.num_leaves

    def children(self) -> list["Structure"]:
        """List the structures just below the root."""
        return [Structure(x, _count(x)) for x in self._outline[2]] if self._outline else []

    def node_data(self) -> tuple[type, Any] | None:
        """Return the root's class and its static data, or None if it is a leaf."""
        if self._outline is None:
            return None
        container, data, _ = self._outline
        if (cls := container.nodetype) is None:
            return data, None
        return cls, list(data) if cls is dict else data

    @staticmethod
    def from_node_data_and_children(
        registry: object, node_data: tuple[type, Any] | None, children: Iterable["Structure"]
    ) -> "Structure":
        """Undo `node_data` and `children`. There is one `registry`, so that says nothing."""
        if node_data is None:
            return Structure(None, 1)
        (cls, data), below = node_data, tuple(child._outline for child in children)
        if cls in CONTAINERS:
            outline = CONTAINERS[cls], tuple(data) if cls is dict else data, below
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            outline = NAMED_TUPLE, cls, below
        else:
            raise ValueError(f"{cls.__name__} is no container. Register it with `register_node`.")
        return Structure(outline, _count(outline))

    def compose(self, inner: "Structure") -> "Structure":
        """Return the structure that has `inner` in place of each leaf."""

        def graft(outline: Outline) -> Outline:
            if outline is None:
                return inner._outline
            return outline[0], outline[1], tuple(map(graft, outline[2]))

        return Structure(graft(self._outline), self.num_leaves * inner.num_leaves)

    def walk(
        self,
        f_node: Callable[[tuple[Any, ...], Any], Any],
        f_leaf: Callable[[Any], Any] | None,
        leaves: Iterable[Any],
    ) -> Any:
        """Fold from the leaves up, with `f_leaf(leaf)` and `f_node(children, static data)`."""
        remaining = iter(self._counted(leaves))

        def visit(outline: Outline) -> Any:
            if outline is None:
                return f_leaf(next(remaining)) if f_leaf else next(remaining)
            container, data, children = outline
            static = list(data) if container is _DICT else data
            return f_node(tuple(map(visit, children)), static)

        return visit(self._outline)

    def from_iterable_tree(self, nested: Any) -> Tree:
        """Build a tree of this structure from iterables that are nested in the same way."""
        if self._outline is None:
            return nested
        container, data, _ = self._outline
        pairs = zip(self.children(), nested, strict=True)
        return container.join(data, [child.from_iterable_tree(x) for child, x in pairs])

    def _counted(self, leaves: Iterable[Any]) -> list[Any]:
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"{self} takes {self.num_leaves} leaves, not {len(leaves)}.")
        return leaves

    def __repr__(self) -> str:
        return f"Structure({_show(self._outline)})"


# Every transformation and optimizer runs these three. So a leaf costs no call, and a dict, which is
# the usual node, is built and matched by a plain loop: twice as fast as through its container.


def _collect(nodes: Iterable[Any], found: list[Any], is_leaf: IsLeaf) -> tuple[Outline, ...]:
    outlines: list[Outline] = []
    for node in nodes:
        container = CONTAINERS.get(cls := type(node))
        if container is None and issubclass(cls, tuple):
            container = container_of(node)
        if container is None or (is_leaf and is_leaf(node)):
            found.append(node)
            outlines.append(None)
        else:
            children, data = container.split(node)
            outlines.append((container, data, _collect(children, found, is_leaf)))
    return tuple(outlines)


def _build(outline: Outline, leaves: Iterator[Any]) -> Tree:
    if outline is None:
        return next(leaves)
    container, data, outlines = outline
    if container is _DICT:
        node = {}
        for i, child in enumerate(outlines):
            node[data[i]] = _build(child, leaves) if child else next(leaves)
        return node
    children = []
    for child in outlines:
        children.append(_build(child, leaves) if child else next(leaves))
    return container.join(data, children)


def _match(outline: Outline, node: Any, found: list[Any], trail: tuple[Any, ...]) -> None:
    if outline is None:
        found.append(node)
        return
    container, data, outlines = outline
    children: list[Any] = []
    if container is _DICT and type(node) is dict:
        for key in data:
            if key in node:
                children.append(node[key])
        fits = len(node) == len(children)
    elif fits := container_of(node) is container:
        parts, node_data = container.split(node)
        children += parts
        fits = node_data == data
    if not fits or len(children) != len(outlines):
        place = "".join(str(step.key(static, i)) for step, static, i in trail) or "the root"
        raise ValueError(
            f"The trees must have the same structure, but at {place} one has {_show(outline)} and "
            f"the other {_show(flatten(node)[1]._outline)}."
        )
    if not any(outlines):  # all leaves
        found += children
        return
    for i, child in enumerate(children):
        _match(outlines[i], child, found, (*trail, (container, data, i)))


def _count(outline: Outline) -> int:
    return 1 if outline is None else sum(map(_count, outline[2]))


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
        raise ValueError(TOO_DEEP) from None
