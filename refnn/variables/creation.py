"""Code outside a layer may change what `Variable(...)` makes there.

The call goes through a stack of creators. At the bottom it makes a plain variable, or the kind
that a distribution strategy has asked for.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from refnn.core.interceptors import InterceptorStack
from refnn.core.scope import Scope

Creator = Callable[..., Any]

CREATORS = InterceptorStack(
    "variable creators", lambda creator, next_creator, _: functools.partial(creator, next_creator)
)

# What the last `next_creator` calls, with Variable's arguments. None means Variable itself.
constructor: Scope[Creator | None] = Scope("variable constructor", None)


def variable_creator_scope(variable_creator: Creator) -> AbstractContextManager[None]:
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
