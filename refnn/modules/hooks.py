"""Hooks let code outside a module change what it makes, reads, writes and calls.

A hook is an interceptor: it is handed `next`, which runs the hooks further in and then the real
thing. It may change the arguments or the result, or not call `next` at all. The outermost runs
first. Here a creator decides what is stored, and a getter what is read:

>>> import refnn as hk
>>> def plus_one(next_creator, shape, dtype, init, context):
...     return next_creator(shape, dtype, init) + 1
>>> def doubled(next_getter, value, context):
...     return next_getter(2 * value)
>>> with hk.new_context() as stores, custom_creator(plus_one), custom_getter(doubled):
...     w = hk.get_parameter("w", [], init=hk.numpy.ones)
>>> float(stores.collect_params()["~"]["w"]), float(w)
(2.0, 4.0)

A hook's `context` argument only describes the entry or the call: its name, module and so on.

Each kind of hook has a stack, which a `with` block pushes on. `get_parameter` and its kin call
`stack.around(real_thing, context)`, which wraps it in each hook from the innermost out. The stacks
are apart from the stores, so a hook also reaches the transformed functions called under it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from refnn.core.interceptors import InterceptorStack
from refnn.core.typing import Function, PyTree
from refnn.modules.frame import current_frame
from refnn.modules.hook_contexts import GetterContext, MethodContext, SetterContext

# The kinds differ only in their link, which is one step of that wrapping: given a hook and the
# `rest` that it will call as `next`, it returns the `next` for the hook outside it.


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


def run(hooks: InterceptorStack, context: GetterContext | SetterContext, value: PyTree) -> PyTree:
    """Pass `value` through getters or setters. The last `next` returns what it is given."""
    return hooks.around(lambda value: value, context)(value)


def custom_creator(
    creator: Function, *, params: bool = True, state: bool = False
) -> AbstractContextManager[None]:
    """In a `with` block, make new entries by `creator(next_creator, shape, dtype, init, context)`.

    What it returns is stored. `params` and `state` say which kinds of entry it makes.
    """
    current_frame("custom_creator")  # which raises outside `new_context`, `init` and `apply`
    return _push(creator, (params, PARAMETER_CREATORS), (state, STATE_CREATORS))


def custom_getter(
    getter: Function, *, params: bool = True, state: bool = False
) -> AbstractContextManager[None]:
    """In a `with` block, pass every read through `getter(next_getter, value, context)`.

    The store is left as it is. `params` and `state` say which kinds of entry it sees.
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
