"""JAX can be told to refuse operands that differ in rank or in dtype.

That is about the program's own arithmetic, and not about how refnn's functions are written. So
the check stands in front of the operators, and of `jax.numpy`'s functions of two arrays.
"""

import functools
import sys
from importlib import import_module

import numpy as np

from refnn import Array
from refnn import numpy as jnp
from refnn.compat.jax.dtypes import is_weak
from refnn.core.errors import warn
from refnn.core.scope import Scope
from refnn.core.typing import ArrayLike, Function

RANKS = Scope("rank promotion", "allow", under_jit="key")
DTYPES = Scope("dtype promotion", "standard", under_jit="key")

_NUMERIC = Array | np.ndarray | np.generic | int | float
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_COMPARISONS = "lt le gt ge eq ne"
_FUNCTIONS = """add subtract multiply divide true_divide floor_divide mod remainder power pow
maximum minimum less less_equal greater greater_equal equal not_equal logaddexp arctan2 hypot"""


class TypePromotionError(ValueError):
    """Two dtypes met under `numpy_dtype_promotion("strict")`."""


@functools.cache
def watch() -> None:
    """Put the check in place, for good."""
    reflected = [f"r{name}" for name in _OPERATORS.split()]
    for name in [*_OPERATORS.split(), *reflected, *_COMPARISONS.split()]:
        setattr(Array, f"__{name}__", _checking(name, getattr(Array, f"__{name}__")))
    for name in _FUNCTIONS.split():
        setattr(import_module("jax.numpy"), name, _checking(name, getattr(jnp, name)))


def _checking(name: str, function: Function) -> Function:
    exponent = {"pow": slice(1, 2), "power": slice(1, 2), "rpow": slice(1)}.get(name, slice(0))

    @functools.wraps(function)
    def checked(*args: object, **kwargs: object) -> object:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("refnn.")
        if not (is_ours or any(map(_is_known_integer, args[exponent]))):
            _check([x for x in args if isinstance(x, _NUMERIC)])
        return function(*args, **kwargs)

    return checked


def _is_known_integer(x: object) -> bool:
    """Such an exponent is a count of multiplications, and no operand."""
    if isinstance(x, Array | np.ndarray):
        return not (x.ndim or getattr(x, "traced", False)) and x.dtype.kind in "iu"
    return isinstance(x, int | np.integer)


def _check(operands: list[ArrayLike]) -> None:
    shapes = [getattr(x, "shape", ()) for x in operands]
    if RANKS.get() != "allow" and len({len(shape) for shape in shapes if shape}) > 1:
        message = (
            f"Operands of the shapes {shapes} need rank promotion, and jax_numpy_rank_promotion is "
            f"{RANKS.get()!r}. Give them the same number of axes, as with `x[None]`."
        )
        if RANKS.get() == "raise":
            raise ValueError(message)
        warn(message)
    if DTYPES.get() == "strict" and operands:
        dtypes = [str(jnp.result_type(x)) for x in operands]
        strong = {dtype for dtype, x in zip(dtypes, operands) if not is_weak(x)}
        if strong - {str(jnp.result_type(*operands))}:
            raise TypePromotionError(
                f"Operands of the dtypes {dtypes} need promotion, and jax_numpy_dtype_promotion is "
                "'strict'. Convert one with `.astype`."
            )
