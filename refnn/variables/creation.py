"""Code outside a layer may change what `Variable(...)` makes there.

The call goes through a stack of creators. At the bottom it makes a plain variable, or the kind
that a distribution strategy has asked for.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from refnn.core.interceptors import InterceptorStack
from refnn.core.scope import Scope
from refnn.core.typing import Function

if TYPE_CHECKING:
    from refnn.variables.variable import Variable


class MakesVariables(Protocol):
    """All that a variable knows of a distribution strategy."""

    def make_variable(self, **kwargs: object) -> "Variable": ...


CREATORS = InterceptorStack(
    "variable creators", lambda creator, next_creator, _: functools.partial(creator, next_creator)
)

# The strategy whose `scope` is in force, if any.
STRATEGY: Scope[MakesVariables | None] = Scope("strategy", None, under_jit="key")


def create(cls: type["Variable"], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Pass the arguments of `Variable(...)` through the creators, all of them by name."""
    call = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
    call.apply_defaults()
    del call.arguments["self"]
    strategy = STRATEGY.get()
    make = strategy.make_variable if strategy else functools.partial(type.__call__, cls)
    return CREATORS.around(make, None)(**call.arguments)


def variable_creator_scope(variable_creator: Function) -> AbstractContextManager[None]:
    """Within a `with` block, make `Variable(...)` call `variable_creator(next_creator, **kwargs)`.

    `kwargs` holds all of Variable's arguments. The creator may change them, wrap the result of
    `next_creator(**kwargs)`, or return something else. The outermost creator runs first.

    >>> from refnn.variables import Variable
    >>> def frozen(next_creator, **kwargs):
    ...     return next_creator(**{**kwargs, "trainable": False})
    >>> with variable_creator_scope(frozen):
    ...     Variable(1.0).trainable
    False
    """
    return CREATORS.push(variable_creator)
