"""Straight-line code for the trees of one structure, which `jit` meets on every call.

For `({"w": *}, [*])` the two functions are, in effect:

    def split(n0):                          def join(leaves):
        n1, n2 = n0                             n3, n4 = leaves
        n3 = n1["w"]                            n2 = [n4]
        n4, = n2                                n1 = {"w": n3}
        return [n3, n4]                         return (n1, n2)

They run several times as fast as the walks in `structures.py`. Keys and static data are passed in
by name, so nothing of the user's becomes code.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from refnn.tree.containers import CONTAINERS, NAMED_TUPLE, container_of
from refnn.tree.structures import Outline, Structure, Tree

_TUPLE, _LIST, _DICT = (CONTAINERS[cls] for cls in (tuple, list, dict))


class Unrolled:
    """`split(tree)` lists what stands where the structure has leaves, or is None if the tree has
    other nodes. `join(leaves)` builds a tree."""

    split: Callable[[Tree], list[Any] | None]
    join: Callable[[Any], Tree]

    def __init__(self, structure: Structure) -> None:
        self._names: dict[str, Any] = {"container_of": container_of}
        self._numbers: Iterator[int] = itertools.count(1)
        self._leaves: list[str] = []
        self._splitting: list[str] = []
        self._joining: list[str] = []
        self._write("n0", structure._outline)
        leaves = f"[{', '.join(self._leaves)}]"
        lines = [
            *("def split(n0):", *self._splitting, f" return {leaves}"),
            *("def join(leaves):", f" {leaves} = leaves", *self._joining, " return n0"),
        ]
        exec(_compiled("\n".join(lines)), self._names)
        self.split, self.join = self._names.pop("split"), self._names.pop("join")

    def _write(self, node: str, outline: Outline) -> None:
        if outline is None:
            self._leaves.append(node)
            return
        container, data, outlines = outline
        children = [f"n{next(self._numbers)}" for _ in outlines]
        row = "".join(f"{child}, " for child in children)
        other_length = f"len({node}) != {len(children)}"
        if container is _DICT:
            keys = list(map(self._name, data))
            differs = f"type({node}) is not dict or {node}.keys() != {self._name(frozenset(data))}"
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
            differs, parts = f"data != {static} or {other_length}", node
            built = f"{known}.join({static}, [{row}])"
        self._splitting += [f" if {differs}: return", f" ({row}) = ({parts})"]
        for child, child_outline in zip(children, outlines):
            self._write(child, child_outline)
        self._joining.append(f" {node} = {built}")

    def _name(self, value: Any) -> str:
        name = f"c{len(self._names)}"
        self._names[name] = value
        return name


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    return compile(source, "<refnn.tree>", "exec")
