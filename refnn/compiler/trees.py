"""Straight-line code for the trees of one structure, which `jit` meets on every call.

For `({"w": *}, [*])` the two functions are, in effect:

    def split(n0):                          def join(leaves):
        n1, n2 = n0                             n3, n4 = leaves
        n3 = n1["w"]                            n2 = [n4]
        n4, = n2                                n1 = {"w": n3}
        return [n3, n4]                         return (n1, n2)

They run several times as fast as the walks in `refnn.tree`. Keys and static data are passed in
by name, so nothing of the user's becomes code.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from refnn.backends.keys import exact
from refnn.transforms.scalars import Packed, carrier
from refnn.tree.containers import CONTAINERS, NAMED_TUPLE, container_of
from refnn.tree.structures import Outline, Structure, Tree

_TUPLE, _LIST, _DICT, _SCALAR = (CONTAINERS[cls] for cls in (tuple, list, dict, Packed))


class Unrolled:
    """`split(tree)` lists what stands where the structure has leaves, or is None if the tree has
    other nodes. `join(leaves)` builds a tree. Each is compiled when it is first used."""

    def __init__(self, structure: Structure) -> None:
        self._names: dict[str, Any] = {f.__name__: f for f in (carrier, container_of, exact)}
        self._numbers: Iterator[int] = itertools.count(1)
        self._leaves: list[str] = []
        self._splitting: list[str] = []
        self._joining: list[str] = []
        self._write("n0", structure._outline)

    @functools.cached_property
    def split(self) -> Callable[[Tree], list[Any] | None]:
        body = [f" {line}" for line in [*self._splitting, f" return [{', '.join(self._leaves)}]"]]
        return self._define("split", "n0", " try:", *body, " except KeyError: return")

    @functools.cached_property
    def join(self) -> Callable[[Iterable[Any]], Tree]:
        unpacking = f" [{', '.join(self._leaves)}] = leaves"
        return self._define("join", "leaves", unpacking, *self._joining, " return n0")

    def _define(self, name: str, argument: str, *body: str) -> Callable[[Any], Any]:
        defined: dict[str, Callable[[Any], Any]] = {}
        exec(_compiled("\n".join([f"def {name}({argument}):", *body])), self._names, defined)
        return defined[name]

    def _write(self, node: str, outline: Outline) -> None:
        if outline is None:
            self._leaves.append(node)
            return
        container, data, outlines = outline
        children = [f"n{next(self._numbers)}" for _ in outlines]
        row = "".join(f"{child}, " for child in children)
        other_length = f"len({node}) != {len(children)}"
        if container is _SCALAR:
            differs, parts = f"type({node}) is not {self._name(data)}", f"carrier({node}),"
            built = f"{self._name(container)}.join({self._name(data)}, [{row}])"
        elif container is _DICT and all(type(key) is str for key in data):
            keys = list(map(self._name, data))
            # The children's names hold the keys at first. A subclass of str would be equal too.
            self._splitting += [
                f" if type({node}) is not dict or {other_length}: return",
                f" ({row}) = {node}",
            ]
            differs = " or ".join(f"type({child}) is not str" for child in children) or "False"
            parts = "".join(f"{node}[{key}], " for key in keys)
            built = f"{{{', '.join(map('{}: {}'.format, keys, children))}}}"
        elif container in (_TUPLE, _LIST, NAMED_TUPLE):
            cls = self._name(data or container.nodetype)
            differs, parts = f"type({node}) is not {cls} or {other_length}", node
            built = {_TUPLE: f"({row})", _LIST: f"[{row}]"}.get(container, f"{cls}({row})")
        else:
            known, static = self._name(container), self._name(data)
            self._splitting += [
                f" if container_of({node}) is not {known}: return",
                f" children, data = {known}.split({node}); {node} = list(children)",
            ]
            changed = (
                "data is not None" if data is None else f"exact(data) != {self._name(exact(data))}"
            )
            differs, parts = f"{changed} or {other_length}", node
            built = f"{known}.join({static}, [{row}])"
        self._splitting += [f" if {differs}: return", f" ({row}) = ({parts})"]
        for child, child_outline in zip(children, outlines):
            self._write(child, child_outline)
        self._joining.append(f" {node} = {built}")

    def _name(self, value: object) -> str:
        name = f"c{len(self._names)}"
        self._names[name] = value
        return name


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    return compile(source, "<refnn.tree>", "exec")
