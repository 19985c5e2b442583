"""`explain` runs a function, and prints its call tree line by line."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from refnn.core.errors import printable
from refnn.core.typing import Function, PyTree
from refnn.debug.call_tree import UNFINISHED, Event, recording
from refnn.debug.formatting import Text, arguments, array_type, describe, name_of
from refnn.modules import hooks
from refnn.stack.combinators import Serial
from refnn.stack.machine import Stack
from refnn.stack.shapes import as_stack
from refnn.variables.creation import CREATORS

METHODS = hooks.METHOD_INTERCEPTORS.name

# For each stack of interceptors: what a call through it does, and what one of them is called.
_STACKS = {
    METHODS: ("", "interceptor"),
    hooks.PARAMETER_CREATORS.name: ("make", "creator"),
    hooks.STATE_CREATORS.name: ("make state", "creator"),
    hooks.PARAMETER_GETTERS.name: ("read", "getter"),
    hooks.STATE_GETTERS.name: ("read state", "getter"),
    hooks.STATE_SETTERS.name: ("write state", "setter"),
    CREATORS.name: ("make", "creator"),
}


class Explanation(Text):
    """The text of an explanation. `result` is what the function returned."""

    result: PyTree


def explain(fn: Function) -> Callable[..., Explanation]:
    """Return a function that runs `fn` and says what happened, as an indented tree.

    It shows each module's call, each parameter's way through the creators and getters, each read of
    a variable, and the data stack around each stack layer. `fn` really runs, and what it returns is
    the text's `result`. If it raises, the tree up to there is a note on the exception.

    >>> import refnn as hk
    >>> model = hk.transform(lambda x: hk.Linear(2, with_bias=False)(x))
    >>> params = model.init(hk.random.PRNGKey(0), jnp.ones(3))
    >>> explain(model.apply)(params, None, jnp.ones(3))
    linear: Linear(float32[3]) -> float32[2]
      read linear/w: float32[3,2]
    """
    if not callable(fn):
        raise TypeError(
            f"explain takes a function or a stack layer, not a {type(fn).__name__}. For a "
            "transformed pair, pass its `init` or its `apply`."
        )

    @functools.wraps(fn, updated=())
    def explained(*args: object, **kwargs: object) -> Explanation:
        with recording() as root:
            try:
                result = fn(*args, **kwargs)
            except Exception as error:
                error.add_note(f"What happened up to there:\n{_tell(root)}")
                raise
        explanation = Explanation(_tell(root))
        explanation.result = result
        return explanation

    return explained


class _Place(NamedTuple):
    """What a line depends on, of the events around its own."""

    depth: int = 0
    stack: str = ""  # the kind of the nearest stack of interceptors
    beneath: Stack = ()  # the data that the layers around this one leave alone
    traced: bool = False


def _tell(root: Event) -> str:
    lines = [line for event in root.children for line in _lines(event, _Place())]
    return "\n".join(lines) or "No module or stack layer ran, and no variable was read."


def _lines(event: Event, place: _Place) -> Iterator[str]:
    if _is_idle_constructor(event) or (event.for_shapes and place.stack == METHODS):
        return
    if event.kind in _STACKS:
        place = place._replace(stack=event.kind)
    if words := _words(event, place):
        remark = "  (traced)" if event.traced and not place.traced else ""
        yield "  " * (place.depth + (event.kind == "view")) + printable(words) + remark
        place = place._replace(depth=place.depth + 1, traced=event.traced)
    # A Serial's layers work on its stack. Any other layer gives its sublayers stacks of their own.
    in_series = isinstance(event.subject, Serial) and event.kind == "layer"
    stack = as_stack(event.args[0]) if in_series else ()
    for child in event.children:
        beneath: Stack = ()
        if in_series and child.kind == "layer" and child.subject in event.subject.sublayers:
            stack = stack[child.subject.n_in :]
            beneath = stack + place.beneath
            stack = (() if child.result is UNFINISHED else as_stack(child.result[0])) + stack
        yield from _lines(child, place._replace(beneath=beneath))


def _is_idle_constructor(event: Event) -> bool:
    """Most constructors only keep their arguments and build other modules."""
    return event.kind == METHODS and all(
        inner.subject.method_name == "__init__"
        if inner.kind == METHODS
        else inner.kind in ("interceptor", "innermost")
        for inner in event.walk()
    )


def _words(event: Event, place: _Place) -> str:
    subject = event.subject
    match event.kind:
        case "layer":
            outputs = UNFINISHED if event.result is UNFINISHED else event.result[0]
            before, after = (_data(x, place.beneath) for x in (event.args[0], outputs))
            return f"{subject._heading()}: {before} -> {after}"
        case "layer init":
            return ""
        case "variable":
            return f"read variable {subject.name}: {_outcome(event)}"
        case "view":
            acts = event.result is not event.args[0]
            label = name_of(type(subject))
            return f"{label}: {_change(event)}{_quantized(subject)}" if acts else f"{label}: as is"
        case "quantizer":
            return f"quantizer {name_of(subject)}: {_change(event)}{_precision(subject)}"
        case "interceptor":
            return f"{_STACKS[place.stack][1]} {name_of(subject)}{_call(event, place.stack)}"
        case "innermost":
            return f"initializer {name_of(event.args[2])}{_request(event)}"
        case kind if kind == METHODS:
            module, method = subject.module, subject.method_name
            called = type(module).__name__ + ("" if method == "__call__" else f".{method}")
            return f"{vars(module).get('module_name', '?')}: {called}{_call(event, kind)}"
        case kind if kind == CREATORS.name:
            return f"make {_outcome(event)}"
        case kind:
            made = _STACKS[kind][1] == "creator"
            how = _outcome(event) if made else _change(event)
            return f"{_STACKS[kind][0]} {subject.full_name}: {how}"


def _call(event: Event, stack: str) -> str:
    if stack == METHODS:
        return f"({', '.join(arguments(event.args, event.kwargs))}) -> {_outcome(event)}"
    if stack == CREATORS.name:
        return f": {_outcome(event)}"
    return _request(event) if _STACKS[stack][1] == "creator" else f": {_change(event)}"


def _request(event: Event) -> str:
    shape, dtype, _ = event.args
    asked, outcome = array_type(shape or (), dtype), _outcome(event)
    return f": {outcome}" if asked == outcome else f": asked for {asked}, gave {outcome}"


def _change(event: Event) -> str:
    before, after = describe(event.args[0]), _outcome(event)
    return before if before == after else f"{before} -> {after}"


def _outcome(event: Event) -> str:
    return "raised" if event.result is UNFINISHED else describe(event.result)


def _data(top: PyTree, beneath: Stack) -> str:
    """The stack from the top down, with a bar before what the layer doesn't touch."""
    if top is UNFINISHED:
        return "raised"
    parts = [", ".join(map(describe, values)) for values in (as_stack(top), beneath)]
    return f"[{' | '.join(parts if beneath else parts[:1]).strip()}]"


def _quantized(view: object) -> str:
    quantizer = vars(view).get("quantizer")
    return f", by {name_of(quantizer)}{_precision(view)}" if quantizer else ""


def _precision(quantizer: object) -> str:
    precision = getattr(quantizer, "precision", None)
    return f", to {precision} bit{'s' * (precision != 1)}" if precision else ""
