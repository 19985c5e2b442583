"""Guards are what a traced program assumes about static attributes.

`jit` already traces anew when a cell that a program reads holds a tree of another structure. So
each trace reads one more cell, whose tree has no leaves, and whose structure says if they hold.
"""

import weakref

from refnn import tree
from refnn.core.cell import Cell
from refnn.core.interpreter import EVALUATE, Interpreter, current

Attributes = dict[str, object]  # an object's `vars`

# Replaced at each change. Until the next, a call needn't look at the attributes one by one.
_version = object()


class _Guards:
    def __init__(self) -> None:
        self.expected: dict[tuple[str, int, str], tuple[Attributes, str, object]] = {}
        self._answer = _version, True

    def hold(self) -> bool:
        version = _version
        if self._answer[0] is not version:
            expected = list(self.expected.values())
            self._answer = version, all(_same(held[name], value) for held, name, value in expected)
        return self._answer[1]


def _same(a: object, b: object) -> bool:
    try:  # in sets, which compare hashes first: `==` on variables would compare their elements
        return a is b or (type(a) is type(b) and {a} == {b})
    except TypeError:
        return False


tree.register_node(_Guards, lambda guards: ((), (guards, guards.hold())), lambda data, _: data[0])

_OF_TRACE: weakref.WeakKeyDictionary[Interpreter, _Guards] = weakref.WeakKeyDictionary()


def assume(attributes: Attributes, name: str) -> None:
    """Make the trace in force valid only while this attribute starts with its present value."""
    key = "before", id(attributes), name
    _guards().expected.setdefault(key, (attributes, name, attributes[name]))


def change(attributes: Attributes, name: str, value: object) -> None:
    """Set an attribute that programs may have been specialized to."""
    global _version
    if current().bottom is not EVALUATE:
        # A program can't set it again, so is valid only where that would change nothing.
        assume(attributes, name)
        _guards().expected["after", id(attributes), name] = attributes, name, value
    attributes[name] = value
    _version = object()


def _guards() -> _Guards:
    trace = current().bottom
    if trace not in _OF_TRACE:
        _OF_TRACE[trace] = guards = _Guards()
        Cell(guards, "the guards of a trace", home=EVALUATE).get()
    return _OF_TRACE[trace]
