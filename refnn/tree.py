"""Trees: nested tuples, lists and dicts whose leaves are arrays, or anything else.

Every transformation works on flat lists of arrays. `flatten` splits a tree into such a list and
a structure, and `unflatten` joins them again. `None` is a tree with no leaves, and a dict's leaves
come in the order of its sorted keys.
"""

import builtins
import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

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

Tree = Any
IsLeaf = Callable[[Any], bool] | None
Class = TypeVar("Class", bound=type)


@dataclasses.dataclass(frozen=True)
class SequenceKey:
    """A step of a path, into a tuple or a list."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclasses.dataclass(frozen=True)
class DictKey:
    """A step of a path, into a dict."""

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclasses.dataclass(frozen=True)
class GetAttrKey:
    """A step of a path, into a named tuple or a dataclass."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


Path = tuple[SequenceKey | DictKey | GetAttrKey, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Container:
    """How to take one type of node apart, put it together, and name its children."""

    split: Callable[[Any], tuple[Iterable[Any], Any]]  # node -> children, static data
    join: Callable[[Any, Any], Any]  # static data, children -> node
    key: Callable[[Any, int], SequenceKey | DictKey | GetAttrKey] = lambda _, i: SequenceKey(i)

    @property
    def nodetype(self) -> type | None:
        """The class that it serves, or None for named tuples, which share one."""
        return next((cls for cls, known in _CONTAINERS.items() if known is self), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _container_for, (self.nodetype,)  # containers compare by identity


def _split_dict(node: dict[Any, Any]) -> tuple[Iterable[Any], tuple[Any, ...]]:
    try:
        keys = tuple(sorted(node))
    except TypeError as error:
        raise ValueError(f"A dict in a tree needs keys that sort, not {list(node)}.") from error
    return builtins.map(node.__getitem__, keys), keys


_CONTAINERS: dict[type, _Container] = {
    type(None): _Container(lambda _: ((), None), lambda *_: None),
    tuple: _Container(lambda node: (node, None), lambda _, children: tuple(children)),
    list: _Container(lambda node: (node, None), lambda _, children: list(children)),
    dict: _Container(
        _split_dict,
        lambda keys, children: dict(zip(keys, children)),
        lambda keys, i: DictKey(keys[i]),
    ),
    OrderedDict: _Container(
        lambda node: (node.values(), tuple(node)),
        lambda keys, children: OrderedDict(zip(keys, children)),
        lambda keys, i: DictKey(keys[i]),
    ),
    defaultdict: _Container(
        lambda node: (_split_dict(node)[0], (node.default_factory, tuple(sorted(node)))),
        lambda data, children: defaultdict(data[0], zip(data[1], children)),
        lambda data, i: DictKey(data[1][i]),
    ),
}
_NAMED_TUPLE = _Container(
    lambda node: (node, type(node)),
    lambda cls, children: cls(*children),
    lambda cls, i: GetAttrKey(cls._fields[i]),
)


def _container_for(nodetype: type | None) -> _Container:
    return _NAMED_TUPLE if nodetype is None else _CONTAINERS[nodetype]


def _container(node: Any) -> _Container | None:
    found = _CONTAINERS.get(type(node))
    if found is None and isinstance(node, tuple) and hasattr(node, "_fields"):
        return _NAMED_TUPLE
    return found


# A shape is None for a leaf, and otherwise (container, static data, the children's shapes).
# Plain tuples hash and compare at C speed, which `jit` relies on.
_Shape = tuple[_Container, Any, tuple[Any, ...]] | None


@dataclasses.dataclass(unsafe_hash=True, slots=True)
class Structure:
    """A tree without its leaves. Structures compare and hash by value."""

    _shape: _Shape
    num_leaves: int

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """Build a tree of this structure around `leaves`."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"{self} takes {self.num_leaves} leaves, not {len(leaves)}.")
        return _build([self._shape], iter(leaves))[0]

    def flatten_up_to(self, tree: Tree) -> list[Any]:
        """List the subtrees of `tree` that stand where this structure has leaves."""
        found: list[Any] = []
        _match(self._shape, tree, found, ())
        return found

    def paths(self) -> list[Path]:
        """List the way from the root to each leaf."""
        return list(_paths(self._shape, ()))

    def __repr__(self) -> str:
        return f"Structure({_show(self._shape)})"


# `jit` runs these two on every call, so they take a node's children at once, not a call for each.


def _collect(nodes: Iterable[Any], found: list[Any], is_leaf: IsLeaf) -> tuple[_Shape, ...]:
    shapes: list[_Shape] = []
    for node in nodes:
        container = _container(node) if isinstance(node, tuple) else _CONTAINERS.get(type(node))
        if container is None or (is_leaf and is_leaf(node)):
            found.append(node)
            shapes.append(None)
        else:
            children, data = container.split(node)
            shapes.append((container, data, _collect(children, found, is_leaf)))
    return tuple(shapes)


def _build(shapes: Iterable[_Shape], leaves: Iterator[Any]) -> list[Tree]:
    nodes = []
    for shape in shapes:
        if shape is None:
            nodes.append(next(leaves))
        else:
            container, data, children = shape
            nodes.append(container.join(data, _build(children, leaves)))
    return nodes


def _match(shape: _Shape, node: Any, found: list[Any], trail: tuple[Any, ...]) -> None:
    if shape is None:
        found.append(node)
        return
    container, data, shapes = shape
    if _container(node) is container:
        children, node_data = container.split(node)
        children = list(children)
        if node_data == data and len(children) == len(shapes):
            for i, child in enumerate(children):
                _match(shapes[i], child, found, (*trail, (container, data, i)))
            return
    place = "".join(str(step.key(static, i)) for step, static, i in trail) or "the root"
    raise ValueError(
        f"The trees must have the same structure, but at {place} one has {_show(shape)} and "
        f"the other {_show(structure(node)._shape)}."
    )


def _paths(shape: _Shape, path: Path) -> Iterator[Path]:
    if shape is None:
        yield path
        return
    container, data, children = shape
    for i, child in enumerate(children):
        yield from _paths(child, (*path, container.key(data, i)))


def _show(shape: _Shape) -> str:
    if shape is None:
        return "*"
    container, data, children = shape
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


def register_node(
    nodetype: type,
    flatten_func: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten_func: Callable[[Any, Any], Any],
) -> None:
    """Make a class a container.

    `flatten_func(node)` returns its children and any hashable static data, and
    `unflatten_func(data, children)` rebuilds it. Registering twice raises ValueError.
    """
    _register(nodetype, _Container(flatten_func, lambda data, xs: unflatten_func(data, tuple(xs))))


def register_dataclass(
    nodetype: Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> Class:
    """Make a dataclass a container, with `data_fields` as children and `meta_fields` static.

    By default the static fields are those declared with `metadata={"static": True}`.
    """
    if data_fields is None or meta_fields is None:
        if data_fields is not meta_fields:
            raise TypeError(
                "register_dataclass takes both data_fields and meta_fields, or neither."
            )
        fields = [f for f in dataclasses.fields(nodetype) if f.name not in drop_fields]
        meta_fields = [f.name for f in fields if f.metadata.get("static")]
        data_fields = [f.name for f in fields if not f.metadata.get("static")]
    children, static = tuple(data_fields), tuple(meta_fields)
    if dataclasses.is_dataclass(nodetype):
        wanted = {f.name for f in dataclasses.fields(nodetype) if f.init} - set(drop_fields)
        if odd := wanted ^ {*children, *static}:
            raise ValueError(
                f"data_fields and meta_fields must together name the fields that "
                f"{nodetype.__name__} takes, but they differ in {sorted(odd)}."
            )

    def split(node: Any) -> tuple[Iterable[Any], Any]:
        read = functools.partial(getattr, node)
        return builtins.map(read, children), tuple(builtins.map(read, static))

    def join(data: Any, values: Any) -> Any:
        return nodetype(**dict(zip((*static, *children), (*data, *values))))

    _register(nodetype, _Container(split, join, lambda _, i: GetAttrKey(children[i])))
    return nodetype


def _register(nodetype: type, container: _Container) -> None:
    if nodetype in _CONTAINERS:
        raise ValueError(f"{nodetype.__name__} is already registered as a tree node.")
    _CONTAINERS[nodetype] = container
