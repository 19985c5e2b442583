"""An inspector is an interpreter that passes each operation on, and shows it to a function.

It looks inside what would otherwise run as one piece (`jit`, `remat`, loops and branches), so
that only primitives and composites are shown, each with the site that asked for it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from refnn.backends.interface import Buffer
from refnn.core.array import Array
from refnn.core.composite import Composite
from refnn.core.identities import alias
from refnn.core.interceptors import Function
from refnn.core.interpreter import EVALUATE, Observer, Params, current, interpreter
from refnn.core.operation import Operation, Primitive
from refnn.core.placement import current_backend
from refnn.core.program import Program
from refnn.core.remat import remat_call
from refnn.core.scope import Scope
from refnn.core.watching import SITE, WATCHERS, Site, current_site, watch
from refnn.modules.hooks import METHOD_INTERCEPTORS


class Computed(NamedTuple):
    """An operation that has just run."""

    op: Operation
    args: Sequence[Array]
    params: Params
    results: Sequence[Array]
    site: Site


@contextmanager
def inspecting(inspect: Callable[[Computed], None]) -> Iterator[None]:
    """In a `with` block, call `inspect` after each primitive and composite, forward or backward.

    What `inspect` computes is not inspected. Raises TypeError inside a function that is being
    traced, where there is no data to look at.

    >>> with inspecting(lambda done: print(done.op.name, done.site.backward)):
    ...     slope = refnn.grad(jnp.sin)(0.0)
    sin False
    cos True
    multiply True
    """
    if current().bottom is not EVALUATE:
        raise TypeError(
            "This function is being traced, so its arrays have no data to look at. Start looking "
            "further out: around the call of the jitted function, loop or branch."
        )
    inspector = _Inspector(inspect)
    with following_paths(), watch(inspector.open_body), interpreter.set(inspector):
        yield


class _Inspector(Observer):
    def __init__(self, inspect: Callable[[Computed], None]) -> None:
        super().__init__()
        self.inspect = inspect

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        if op is remat_call:
            with interpreter.set(self):  # a tape further in keeps its one note for the whole
                return [alias(x) for x in op.expand(args, params)]
        results = self.below.apply(op, args, params)
        if isinstance(op, Primitive | Composite):
            computed = Computed(op, args, params, results, current_site())
            with interpreter.set(EVALUATE), WATCHERS.set(None):
                self.inspect(computed)
        return results

    def open_body(self, function: Function, kind: str, subject: Any) -> Function:
        """Replay the body of a loop or a branch, where its compiled form would have run."""
        return functools.partial(self._replay, subject) if kind == "body" else function

    def _replay(self, body: Program, *buffers: Buffer) -> list[Buffer]:
        backend = current_backend()
        args = [Array(t, backend, x) for t, x in zip(body.input_types, buffers, strict=True)]
        with interpreter.set(self):
            return [x.buffer_on(backend) for x in body(*args)]


@contextmanager
def following_paths() -> Iterator[None]:
    """In a `with` block, sites name the module or the stack layer that is running."""
    watchers = WATCHERS.get() or ()
    with WATCHERS.set(watchers if _follow_path in watchers else (_follow_path, *watchers)):
        yield


# The innermost stack layer that is running, and its path.
_LAYER: Scope[tuple[Any, str]] = Scope("running layer", (None, ""))


def layer_step(layer: Any, parent: Any) -> str:
    """Name a stack layer within its parent, by its place as well: layers often share a name."""
    name = layer.name or type(layer).__name__.lstrip("_")
    siblings = list(parent.sublayers) if parent else []
    return f"{siblings.index(layer)}:{name}" if layer in siblings else name


def _follow_path(function: Function, kind: str, subject: Any) -> Function:
    site, running = SITE.get(), _LAYER.get()
    if kind == METHOD_INTERCEPTORS.name:  # in its constructor, a module has no path yet
        name = vars(subject.module).get("module_name")
        path = "/".join(filter(None, [running[1], name])) if name else site.path
    elif kind == "layer":
        path = "/".join(filter(None, [site.path, layer_step(subject, running[0])]))
        running = subject, path
    else:
        return function

    def on_path(*args: Any, **kwargs: Any) -> Any:
        with SITE.set(site._replace(path=path)), _LAYER.set(running):
            return function(*args, **kwargs)

    return on_path
