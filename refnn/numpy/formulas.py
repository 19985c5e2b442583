"""A function of floats that takes several steps should round only once, at the end."""

import functools
import inspect
from collections.abc import Callable

from refnn.core.array import Array
from refnn.core.typing import ArrayLike
from refnn.numpy.conversion import convert
from refnn.numpy.promotion import promoted
from refnn.numpy.signatures import by_position
from refnn.ops.elementwise import widened


def rounded_once(function: Callable[..., Array], *args: ArrayLike) -> Array:
    """Call a function of float arrays on anything: promote, widen 16 bits, and round the result."""
    operands = promoted(*args, floating=True)
    return convert(function(*map(widened, operands)), *operands[0].type[1:])


def formula(function: Callable[..., Array]) -> Callable[..., Array]:
    """Have every call of `function` go through `rounded_once`.

    Every parameter must be an array. One with a default is promoted like the others.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: ArrayLike, **kwargs: ArrayLike) -> Array:
        return rounded_once(function, *by_position(signature, args, kwargs))

    return call
