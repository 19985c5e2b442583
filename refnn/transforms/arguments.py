"""What the differentiating functions ask of their arguments, and of the function's result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from refnn import tree
from refnn.core.array import Array, Mutable, as_array
from refnn.core.dtypes import is_float
from refnn.core.typing import Function, PyTree

Argnums: TypeAlias = int | Sequence[int]


def check_function(name: str, fun: Function, holomorphic: bool = False) -> None:
    if not callable(fun):
        raise TypeError(f"{name} takes a function, as in {name}(f)(x), but got {fun!r}.")
    if holomorphic:
        raise TypeError("holomorphic=True needs complex numbers, which refnn doesn't have.")


def choose(
    name: str, fun: Function, argnums: Argnums, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[Function, PyTree]:
    """Return `fun` as a function of one value, and that: the argument at `argnums`, or a tuple."""
    single = not isinstance(argnums, Iterable)
    positions = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if not all(-len(args) <= i < len(args) for i in positions):
        raise TypeError(
            f"{name} was asked for argnums={argnums}, but the call has {len(args)} positional "
            "arguments. Pass what you differentiate by position."
        )
    positions = [i % len(args) for i in positions]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice.")

    def of_chosen(chosen: PyTree) -> PyTree:
        replaced = dict(zip(positions, [chosen] if single else chosen, strict=True))
        return fun(*[replaced.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    return of_chosen, args[positions[0]] if single else tuple([args[i] for i in positions])


def check_floats(name: str, values: Sequence[Array | Mutable], what: str = "arguments") -> None:
    for x in values:
        dtype = (x if isinstance(x, Array) else x.cells[0].value).type.dtype
        if not is_float(dtype):
            raise TypeError(
                f"{name} needs floating-point {what}, but got {dtype}. Write 2.0 for 2, cast "
                "with `.astype(float)`, or choose another argument with argnums."
            )


def split_aux(output: PyTree, has_aux: bool) -> tuple[PyTree, tuple[PyTree, ...]]:
    """Return the output proper, and `(aux,)` or `()`."""
    if not has_aux:
        return output, ()
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"With has_aux=True the function must return a pair (output, aux), not {output!r}."
        )
    return output[0], (output[1],)


def check_scalar(output: PyTree) -> Array:
    if type(output) is not Array and (structure := tree.structure(output)) != tree.structure(0):
        raise TypeError(
            f"grad needs a function that returns one scalar, but this returns {structure}. "
            "To return more, return (value, aux) and pass has_aux=True."
        )
    value = as_array(output)
    if value.shape or not is_float(value.dtype):
        raise TypeError(
            f"grad needs a function that returns a float scalar, but this returns "
            f"{value.type}. Reduce it with `.sum()` or `.mean()`, or use vjp."
        )
    return value
