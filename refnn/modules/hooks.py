"""Hooks let code outside a module change what it makes, reads, writes and calls.

Each kind is an interceptor stack. They differ only in what a hook is passed. The stacks are no
part of a context, so a hook also reaches the transformed functions that are called under it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from refnn.core.interceptors import Function, InterceptorStack
from refnn.modules.context import current_frame

if TYPE_CHECKING:
    from refnn.modules.module import Module

Init = Callable[[Sequence[int], Any], Any]


class GetterContext(NamedTuple):
    """What a creator or getter is told: the entry, and the arguments that it was asked for with."""

    full_name: str
    module: "Module | None"
    original_dtype: Any
    original_shape: Sequence[int] | None
    original_init: Init | None
    lifted_prefix_name: str | None

    @property
    def module_name(self) -> str:
        """`full_name` up to its last slash."""
        return self.full_name.rpartition("/")[0]

    @property
    def name(self) -> str:
        """`full_name` after its last slash."""
        return self.full_name.rpartition("/")[2]


class SetterContext(NamedTuple):
    """What a setter is told. The dtype and shape are trees, with the structure of the value."""

    full_name: str
    module: "Module | None"
    original_dtype: Any
    original_shape: Any
    lifted_prefix_name: str | None

    @property
    def module_name(self) -> str:
        """`full_name` up to its last slash."""
        return self.full_name.rpartition("/")[0]

    @property
    def name(self) -> str:
        """`full_name` after its last slash."""
        return self.full_name.rpartition("/")[2]


class MethodContext(NamedTuple):
    """What a method interceptor is told.

    `orig_method` is bound to `module` and skips the remaining interceptors. `orig_class` is the
    class that defines it.
    """

    module: "Module"
    method_name: str
    orig_method: Function
    orig_class: type


class _DoNotStore:
    """A creator or setter returns this to keep a value out of the store."""

    @property
    def shape(self) -> NoReturn:
        raise ValueError(
            "DO_NOT_STORE is not an array. A creator that returns it needs a `custom_getter` that "
            "supplies the value, from `context.original_init` for example."
        )

    dtype = shape

    def __repr__(self) -> str:
        return "DO_NOT_STORE"


DO_NOT_STORE: Any = _DoNotStore()
"""From a creator: store nothing, and let a getter supply it. From a setter: keep the old value."""


def _link_creator(creator: Function, rest: Function, context: GetterContext) -> Function:
    return lambda shape, dtype, init: creator(rest, shape, dtype, init, context)


def _link_value(hook: Function, rest: Function, context: GetterContext | SetterContext) -> Function:
    return lambda value: hook(rest, value, context)


def _link_method(interceptor: Function, rest: Function, context: MethodContext) -> Function:
    return lambda *args, **kwargs: interceptor(rest, args, kwargs, context)


PARAMETER_CREATORS = InterceptorStack("parameter creators", _link_creator)
PARAMETER_GETTERS = InterceptorStack("parameter getters", _link_value)
STATE_CREATORS = InterceptorStack("state creators", _link_creator)
STATE_GETTERS = InterceptorStack("state getters", _link_value)
STATE_SETTERS = InterceptorStack("state setters", _link_value)
METHOD_INTERCEPTORS = InterceptorStack("method interceptors", _link_method)


def custom_creator(
    creator: Function, *, params: bool = True, state: bool = False
) -> AbstractContextManager[None]:
    """In a `with` block, make new entries by `creator(next_creator, shape, dtype, init, context)`.

    What it returns is stored. `params` and `state` say which kinds of entry it makes.

    >>> import refnn as hk
    >>> def doubled(next_creator, shape, dtype, init, context):
    ...     return 2 * next_creator(shape, dtype, init)
    >>> with hk.new_context() as context, hk.custom_creator(doubled):
    ...     w = hk.get_parameter("w", [], init=hk.numpy.ones)
    >>> float(w), float(context.collect_params()["~"]["w"])
    (2.0, 2.0)
    """
    current_frame("custom_creator")
    return _push(creator, (params, PARAMETER_CREATORS), (state, STATE_CREATORS))


def custom_getter(
    getter: Function, *, params: bool = True, state: bool = False
) -> AbstractContextManager[None]:
    """In a `with` block, pass every read through `getter(next_getter, value, context)`.

    The store is left as it is. `params` and `state` say which kinds of entry it sees.

    >>> import refnn as hk
    >>> def doubled(next_getter, value, context):
    ...     return next_getter(2 * value)
    >>> with hk.new_context() as context, hk.custom_getter(doubled):
    ...     w = hk.get_parameter("w", [], init=hk.numpy.ones)
    >>> float(w), float(context.collect_params()["~"]["w"])
    (2.0, 1.0)
    """
    current_frame("custom_getter")
    return _push(getter, (params, PARAMETER_GETTERS), (state, STATE_GETTERS))


def custom_setter(setter: Function) -> AbstractContextManager[None]:
    """In a `with` block, `set_state` stores what `setter(next_setter, value, context)` returns."""
    current_frame("custom_setter")
    return STATE_SETTERS.push(setter)


def intercept_methods(interceptor: Function) -> AbstractContextManager[None]:
    """In a `with` block, run modules' methods by `interceptor(next_f, args, kwargs, context)`.

    It sees constructors too, before the module has a name. Unlike the other hooks it may be
    entered outside a context.
    """
    return METHOD_INTERCEPTORS.push(interceptor)


@contextmanager
def _push(hook: Function, *choices: tuple[bool, InterceptorStack]) -> Iterator[None]:
    with ExitStack() as blocks:
        for chosen, stack in choices:
            if chosen:
                blocks.enter_context(stack.push(hook))
        yield
