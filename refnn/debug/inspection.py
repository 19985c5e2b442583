"""An inspector is an interpreter that passes each operation on, and shows it to a function.

It looks inside what would otherwise run as one piece (`jit`, `remat`, loops and branches), so
that only primitives and composites are shown, each with the site that asked for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

from refnn.core.array import Array
from refnn.core.identities import alias
from refnn.core.interpreter import EVALUATE, Observer, Params, current, interpreter
from refnn.core.operation import Operation
from refnn.core.scope import Scope
from refnn.core.typing import Function
from refnn.debug.watchers import unwatched, watch
from refnn.modules.hooks import METHOD_INTERCEPTORS
from refnn.ops.composite import Composite
from refnn.ops.primitive import Primitive
from refnn.stack.base import Layer
from refnn.transforms.callback import Control
from refnn.transforms.remat import remat_call
from refnn.transforms.sites import SITE, Site, as_gradient, current_site

P = ParamSpec("P")
T = TypeVar("T")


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
    with following_paths(), interpreter.set(_Inspector(inspect)):
        yield


class _Inspector(Observer):
    def __init__(self, inspect: Callable[[Computed], None]) -> None:
        super().__init__()
        self.inspect = inspect

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        if op is remat_call or isinstance(op, Control):
            with interpreter.set(self):  # a tape further in keeps its one entry for the whole
                pairs = zip(op.expand(args, params), op.result_types(args, params), strict=True)
                return [alias(x, weak=t.weak) for x, t in pairs]
        results = self.below.apply(op, args, params)
        if isinstance(op, Primitive | Composite):
            computed = Computed(op, args, params, results, current_site())
            with interpreter.set(EVALUATE), unwatched():
                self.inspect(computed)
        return results

    def defer(self, rule: Callable[P, T]) -> Callable[P, T]:
        return as_gradient(rule)


def following_paths() -> AbstractContextManager[object]:
    """In a `with` block, sites name the module or the stack layer that is running."""
    return watch(_follow_path)


# The innermost stack layer that is running, and its path.
_LAYER: Scope[tuple[Layer | None, str]] = Scope("running layer", (None, ""))


def layer_step(layer: Layer, parent: Layer | None) -> str:
    """Name a stack layer within its parent, by its place as well: layers often share a name."""
    name = layer.name or type(layer).__name__.lstrip("_")
    siblings = list(getattr(parent, "_operands", None) or parent.sublayers) if parent else []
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

    def on_path(*args: object, **kwargs: object) -> object:
        with SITE.set(site._replace(path=path)), _LAYER.set(running):
            return function(*args, **kwargs)

    return on_path
