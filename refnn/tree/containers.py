"""The kinds of node that a tree can have, and the steps of a path through them."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)
KeyedSplit = Callable[[Any], tuple[Iterable[tuple[Hashable, Any]], Any]]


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


@dataclasses.dataclass(frozen=True)
class FlattenedIndexKey:
    """A step of a path, into a registered node that doesn't name its children."""

    key: int

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


Path = tuple[Any, ...]  # of these four, or of whatever a registered node names its children by


def label_of(step: Hashable) -> Any:
    """Return the position, the key or the name, whichever the step has."""
    if isinstance(step, SequenceKey | DictKey | GetAttrKey | FlattenedIndexKey):
        (step,) = vars(step).values()
    return step


def path_name(path: Path) -> str:
    """Such as `linear/w`, for the steps `['linear']` and `['w']`."""
    return "/".join(str(label_of(step)) for step in path)


@dataclasses.dataclass(frozen=True, eq=False)
class Container:
    """How to take one type of node apart, put it together, and name its children."""

    split: Callable[[Any], tuple[Iterable[Any], Any]]  # node -> children, static data
    join: Callable[[Any, Any], Any]  # static data, children -> node
    key: Callable[[Any, int], Hashable] = lambda _, i: SequenceKey(i)  # from the static data
    split_with_keys: KeyedSplit | None = None  # where only the node itself knows them

    @property
    def nodetype(self) -> type | None:
        """The class that it serves, or None for named tuples, which share one."""
        return next((cls for cls, known in CONTAINERS.items() if known is self), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _container_for, (self.nodetype,)  # containers compare by identity


def _split_dict(node: dict[Any, Any]) -> tuple[Iterable[Any], tuple[Any, ...]]:
    keys, children = [*node], []
    try:
        keys.sort()
    except TypeError as error:
        raise ValueError(f"A dict in a tree needs keys that sort, not {list(node)}.") from error
    for key in keys:
        children.append(node[key])
    return children, tuple(keys)


CONTAINERS: dict[type, Container] = {
    type(None): Container(lambda _: ((), None), lambda *_: None),
    tuple: Container(lambda node: (node, None), lambda _, children: tuple(children)),
    list: Container(lambda node: (node, None), lambda _, children: list(children)),
    dict: Container(
        _split_dict,
        lambda keys, children: dict(zip(keys, children)),
        lambda keys, i: DictKey(keys[i]),
    ),
    OrderedDict: Container(
        lambda node: (node.values(), tuple(node)),
        lambda keys, children: OrderedDict(zip(keys, children)),
        lambda keys, i: DictKey(keys[i]),
    ),
    defaultdict: Container(
        lambda node: (_split_dict(node)[0], (node.default_factory, tuple(sorted(node)))),
        lambda data, children: defaultdict(data[0], zip(data[1], children)),
        lambda data, i: DictKey(data[1][i]),
    ),
}
NAMED_TUPLE = Container(
    lambda node: (node, type(node)),
    lambda cls, children: cls(*children),
    lambda cls, i: GetAttrKey(cls._fields[i]),
)


def _container_for(nodetype: type | None) -> Container:
    return NAMED_TUPLE if nodetype is None else CONTAINERS[nodetype]


def container_of(node: Any) -> Container | None:
    found = CONTAINERS.get(type(node))
    if found is None and isinstance(node, tuple) and hasattr(node, "_fields"):
        return NAMED_TUPLE
    return found


def register_node(
    nodetype: type,
    flatten_func: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten_func: Callable[[Any, Any], Any],
    flatten_with_keys_func: KeyedSplit | None = None,
) -> None:
    """Make a class a container.

    `flatten_func(node)` returns its children and any hashable static data, and
    `unflatten_func(data, children)` rebuilds it. `flatten_with_keys_func` gives each child as
    `(key, child)`, for paths. Registering twice raises ValueError.
    """
    container = Container(
        flatten_func,
        lambda data, children: unflatten_func(data, tuple(children)),
        lambda _, i: FlattenedIndexKey(i),
        flatten_with_keys_func,
    )
    _register(nodetype, container)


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
        return map(read, children), tuple(map(read, static))

    def join(data: Any, values: Any) -> Any:
        return nodetype(**dict(zip((*static, *children), (*data, *values))))

    _register(nodetype, Container(split, join, lambda _, i: GetAttrKey(children[i])))
    return nodetype


def _register(nodetype: type, container: Container) -> None:
    if nodetype in CONTAINERS:
        raise ValueError(f"{nodetype.__name__} is already registered as a tree node.")
    CONTAINERS[nodetype] = container
