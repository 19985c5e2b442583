"""JAX's loops and branches. Unlike Haiku's, they leave the keys and the names of a context alone.

Under `disable_jit` they are Python's own, so that a program can be stepped through.
"""

from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import tree
from refnn.compat.jax.settings import jit_disabled
from refnn.core.typing import ArrayLike, Function, PyTree
from refnn.modules.control import NO_OPERAND, given_operands
from refnn.transforms.control import scan as scanning
from refnn.transforms.control import switch as branching
from refnn.transforms.control import while_loop as looping
from refnn.transforms.control.bodies import as_arrays

__all__ = ["cond", "fori_loop", "map", "scan", "switch", "while_loop"]


def _stepping(*values: PyTree) -> bool:
    """Say whether `jit` is disabled, and Python has the data to decide with."""
    return jit_disabled.value and not any(getattr(x, "traced", 0) for x in tree.leaves(values))


def scan(
    f: Function,
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[PyTree, PyTree]:
    """As `refnn.scan`."""
    if not _stepping() or not (steps := scanning.scan_length(xs, length)):
        return scanning.scan(f, init, xs, length, reverse)
    ys = {}
    for i in range(steps)[:: -1 if reverse else 1]:
        init, ys[i] = f(init, tree.map(lambda x, i=i: jnp.asarray(x)[i], xs))
    return init, tree.map(lambda *rows: jnp.stack(rows), *[ys[i] for i in range(steps)])


def map(f: Function, xs: PyTree, *, batch_size: int | None = None) -> PyTree:
    """As `refnn.map`."""
    return scanning.map_by(scan, f, xs, batch_size)


def while_loop(cond_fun: Function, body_fun: Function, init_val: PyTree) -> PyTree:
    """As `refnn.while_loop`."""
    while _stepping() and _stepping(more := cond_fun(init_val)):
        if not more:
            return init_val
        init_val = as_arrays(body_fun(init_val))
    return looping.while_loop(cond_fun, body_fun, init_val)


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Function,
    init_val: PyTree,
    *,
    unroll: int | bool | None = None,
) -> PyTree:
    """As `refnn.fori_loop`."""
    start, stop, steps = looping.fori_bounds(lower, upper)
    if not _stepping(start, stop):
        return looping.count(start, stop, steps, body_fun, init_val)
    while start < stop:
        start, init_val = start + 1, body_fun(start, init_val)
    return init_val


def cond(
    pred: ArrayLike,
    true_fun: PyTree,
    false_fun: Function,
    *operands: PyTree,
    operand: PyTree = NO_OPERAND,
) -> PyTree:
    """As `refnn.cond`."""
    operands = given_operands(operands, operand)
    if len(operands) == 2 and not callable(true_fun) and callable(operands[1]):  # JAX's oldest form
        return cond(pred, lambda: false_fun(true_fun), lambda: operands[1](operands[0]))
    if _stepping(pred):
        return (true_fun if pred else false_fun)(*operands)
    return branching.cond(pred, true_fun, false_fun, *operands)


def switch(
    index: ArrayLike, branches: Sequence[Function], *operands: PyTree, operand: PyTree = NO_OPERAND
) -> PyTree:
    """As `refnn.switch`."""
    operands = given_operands(operands, operand)
    if _stepping(index):
        return branches[min(max(int(jnp.asarray(index)), 0), len(branches) - 1)](*operands)
    return branching.switch(index, branches, *operands)
