"""Ways to give a function its parameters without spelling them out. `help` still shows them."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

from refnn.core.array import Array
from refnn.core.typing import ArrayLike, Function

F = TypeVar("F", bound=Function)


def by_position(
    signature: inspect.Signature, args: Sequence[ArrayLike], kwargs: Mapping[str, ArrayLike]
) -> Sequence[ArrayLike]:
    """Return a value for each parameter, in order."""
    if not kwargs and len(args) == len(signature.parameters):
        return args
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def declared(header: str, doc: str, function: Callable[..., Array]) -> Callable[..., Array]:
    """Give a function of `*arrays` a header, such as "gammainc(a, x)", and a docstring."""
    name, *names = re.findall(r"\w+", header)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(each, kind) for each in names])

    @functools.wraps(function)
    def call(*args: ArrayLike, **kwargs: ArrayLike) -> Array:
        return function(*by_position(signature, args, kwargs))

    call.__name__, call.__qualname__, call.__doc__ = name, name, doc
    vars(call)["__signature__"] = signature
    return call


def arguments_of(model: F) -> Callable[[Function], F]:
    """Let a function take what `model` does. It gets every argument by name, defaults included."""
    signature = inspect.signature(model)

    def decorate(function: Function) -> F:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return function(**bound.arguments)

        vars(call)["__signature__"] = signature
        return cast(F, call)

    return decorate
