"""A pickle is a program for a stack machine, whose steps import things and call them.

This machine only writes down what would have been imported and called, in a graph of Calls. So it
runs nothing, not even NumPy's or a dict's own methods, and the graph can be measured before use.
"""

import itertools
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from refnn.checkpoint.importers.sources import Source, check_size, corrupt
from refnn.checkpoint.layout import Unreadable

Graph = Any  # a Call, a tuple of graphs, or a Python number, string or constant

MAX_STEPS = 5_000_000  # an array takes about 30
MAX_NESTING = 100  # the inside of an array counts for up to 5
MAX_UNFINISHED = 100_000  # values that wait for their container
VALUE_SIZE = 64  # the bytes that any value counts for, besides its data


@dataclass(slots=True, eq=False)
class Call:
    """`name(*args)`, which then got `items` and `state`. Without `args`, the global itself."""

    name: str
    args: tuple[Graph, ...] | None = None
    state: Graph = None
    items: list[Graph] = field(default_factory=list)  # for a dict, keys and values in turn
    keyed: bool = False  # whether the items were set, as a dict's are, and not appended
    new: bool = False  # whether it is `name.__new__(name, *args)`, which shows `name` is a class


_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS = {
    **dict.fromkeys(["EMPTY_DICT", "DICT"], "builtins.dict"),
    **dict.fromkeys(["EMPTY_LIST", "LIST", "EMPTY_SET", "FROZENSET"], "builtins.list"),
}
_COUNTS = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def parse(source: Source, rename: Callable[[str], str]) -> Graph:
    """Return the graph of a pickle, or a tuple for several that stand end to end.

    `rename` is shown each global as it comes. It raises, or returns the name to note.
    """
    graphs, budget = [], iter(range(MAX_STEPS))
    while True:
        graphs.append(_run(zip(budget, pickletools.genops(cast(Any, source))), rename))
        if not source.left or source.file.peek(1)[:1] != b"\x80":  # type: ignore[union-attr]
            break
    graph = graphs[0] if len(graphs) == 1 else tuple(graphs)
    check_size(_measure(graph, 0, {})[0], source.limit)
    return graph


def _run(steps: Iterator[tuple[int, tuple[Any, Any, Any]]], rename: Callable[[str], str]) -> Graph:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def operands(op: str) -> list[Any]:
        start = len(stack) - _COUNTS[op] if op in _COUNTS else marks.pop()
        taken, stack[start:] = stack[start:], ()
        return taken

    for _, (opcode, argument, _) in steps:
        match op := opcode.name:
            case _ if op in _LITERALS:
                stack.append(argument)
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
                if len(marks) > 2 * MAX_NESTING:
                    raise _too_deep()
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(operands(op)))
            case _ if op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            case _ if op in _CONTAINERS:
                items = [] if op.startswith("EMPTY") else operands(op)
                stack.append(Call(_CONTAINERS[op], (), None, items))
                if len(stack) > MAX_UNFINISHED:  # so as not to read all of a very deep pickle
                    raise Unreadable(
                        f"is nested deeper than the limit of {MAX_NESTING} levels, or has a tuple "
                        f"of more than {MAX_UNFINISHED:,} containers."
                    )
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                items = operands(op)
                stack[-1].items += items
                stack[-1].keyed = op.startswith("SET")
            case "GLOBAL":
                stack.append(Call(rename(argument.replace(" ", "."))))
            case "STACK_GLOBAL":
                stack[-2:] = [Call(rename(".".join(stack[-2:])))]
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                keywords = (stack.pop(),) if op == "NEWOBJ_EX" else ()
                function, args = stack[-2:]
                if function.args is not None or type(args) is not tuple:
                    raise corrupt("it calls something that is no function")
                stack[-2:] = [Call(function.name, args + keywords, new=op != "REDUCE")]
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "POP":
                stack.pop()
            case "POP_MARK":
                operands(op)
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case "STOP":
                return stack.pop()
            case "INST":
                stack.append(Call(rename(argument.replace(" ", ".")), tuple(operands(op))))
            case _:
                raise Unreadable(f"is corrupt, or a pickle of more than data: it has a {op} step.")
    raise Unreadable(f"is a pickle of more steps than the limit of {MAX_STEPS:,}.")


def _measure(node: Graph, depth: int, seen: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return a node's size and height as a tree, in which what is shared stands many times."""
    if not isinstance(node, tuple | Call):
        if isinstance(node, int):
            return VALUE_SIZE + node.bit_length() // 8, 0
        return VALUE_SIZE + (len(node) if isinstance(node, str | bytes | bytearray) else 0), 0
    if id(node) not in seen and depth < MAX_NESTING:
        size, height = VALUE_SIZE, 0
        parts = [node] if isinstance(node, tuple) else [node.args or (), [node.state], node.items]
        for child in itertools.chain(*parts):
            child_size, child_height = _measure(child, depth + 1, seen)
            size, height = size + child_size, max(height, child_height)
        seen[id(node)] = size, height + 1
    if id(node) not in seen or depth + seen[id(node)][1] > MAX_NESTING:
        raise _too_deep()
    return seen[id(node)]


def _too_deep() -> Unreadable:
    return Unreadable(f"is nested deeper than the limit of {MAX_NESTING} levels, or holds itself.")
