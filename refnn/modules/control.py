"""Loops, branches and `vmap`, which are JAX's outside a context and Haiku's inside one.

`refnn.control` threads every cell through a body, so parameters, state and keys need no help.
These functions check their arguments, and keep the conventions of `conventions.py`.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from refnn import numpy as jnp
from refnn import tree
from refnn.control import branching, looping, scanning
from refnn.control.bodies import check_carry
from refnn.control.mapping import Rows, map_rows
from refnn.core.array import Array, as_array, read_variables
from refnn.core.errors import ShapeError
from refnn.core.interceptors import Function
from refnn.core.trace import Trace
from refnn.modules.abstract_init import scratch_names
from refnn.modules.conventions import (
    REPEATING,
    as_body,
    first_step,
    full_reserve,
    initializing,
    keys_restored_on_error,
)
from refnn.modules.errors import describe
from refnn.modules.frame import FRAME, current_frame
from refnn.modules.keys import next_rng_keys, with_rng

_NO_OPERAND: Any = object()


def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`. Return the last carry and the `y`s.

    All three may be trees. With `reverse` the last row comes first, and each `y` still stands
    where its `x` does. `unroll` changes no result, and is ignored. Raises ValueError unless `xs`
    and `length` agree on the number of steps, and TypeError if the carry changes shape or dtype.

    >>> total, totals = scan(lambda total, x: (total + x, total + x), 0, jnp.arange(4))
    >>> int(total), totals.tolist()
    (6, [0, 1, 3, 6])
    """
    xs = _arrays(xs)
    length = scanning.scan_length(xs, length)
    if not initializing():
        with full_reserve():
            return scanning.scan(as_body(f), read_variables(init), xs, length, reverse)

    def first_row(x: Array) -> Array:
        return x[-1 if reverse else 0] if length else jnp.zeros(x.shape[1:], x.dtype)

    with first_step(followed=length > 1):
        carry, y = _arrays(scanning.as_pair(f(_arrays(init), tree.map(first_row, xs))))
    init = check_carry("scan", _arrays(init), carry)
    if length <= 1:
        return carry if length else init, tree.map(lambda y: y[None][:length], y)

    def joined(y: Array, ys: Array) -> Array:
        return jnp.concatenate([y.astype(ys.dtype)[None], ys][:: -1 if reverse else 1])

    others = tree.map(lambda x: x[:-1] if reverse else x[1:], xs)
    with full_reserve(), REPEATING.set(current_frame("scan").context):
        carry, ys = scanning.scan(as_body(f), carry, others, length - 1, reverse)
    return carry, tree.map(joined, y, ys)


def map(f: Function, xs: Any, *, batch_size: int | None = None) -> Any:
    """Stack `f(x)` for each row `x` of the tree `xs`, one row after another.

    With `batch_size`, each step is a `vmap` over that many rows (over all of them for 0).

    >>> map(lambda x: x * x, jnp.arange(5), batch_size=2).tolist()
    [0, 1, 4, 9, 16]
    """
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, xs)[1]
    if batch_size < 0:
        raise ValueError(f"The batch_size of map can't be negative, but it is {batch_size}.")
    xs = _arrays(xs)
    length = scanning.scan_length(xs, None)
    if not 0 < batch_size < length:
        return vmap(f)(xs)
    steps = length // batch_size
    whole = steps * batch_size
    batches = tree.map(lambda x: x[:whole].reshape(steps, batch_size, *x.shape[1:]), xs)
    ys = tree.map(lambda y: y.reshape(whole, *y.shape[2:]), map(vmap(f), batches))
    if whole == length:
        return ys
    left_over = vmap(f)(tree.map(lambda x: x[whole:], xs))
    return tree.map(lambda *parts: jnp.concatenate(parts), ys, left_over)


def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: int | bool | None = None
) -> Any:
    """Return `value` after `for i in range(lower, upper): value = body_fun(i, value)`.

    It is a `scan` if the bounds are known, and a `while_loop` if one is traced. Raises TypeError
    unless they are integer scalars, or if the value changes shape or dtype. `unroll` is ignored.

    >>> int(fori_loop(1, 5, lambda i, product: product * i, 1))
    24
    """
    lower, upper = (_integer("A bound of fori_loop", bound) for bound in (lower, upper))
    steps = None if lower.traced or upper.traced else int(upper) - int(lower)
    i, value = lower + 0 * upper, _arrays(init_val)  # The index has the dtype of both bounds.
    empty = steps is not None and steps <= 0
    if initializing() and (not empty or _writes(functools.partial(body_fun, i, value))):
        with first_step(followed=steps != 1):
            first = _arrays(body_fun(i, value))
        value = check_carry("fori_loop", value, first)
        if steps == 1:
            return first
        # If the range is empty, that step counts only for the entries that it made.
        value = tree.map(functools.partial(jnp.where, lower < upper), first, value)
        i, steps = i + 1, None if steps is None else steps - 1
    with full_reserve():
        return looping.fori_loop(i, upper, steps, as_body(body_fun), value)


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Return `value` after `while cond_fun(value): value = body_fun(value)`.

    Raises TypeError unless `cond_fun` returns one boolean and the value keeps its shape and dtype.
    Raises ValueError if `cond_fun` sets state or draws a key, or if the body, which might never
    run, makes a parameter or a state entry. `refnn.while_loop` raises ValueError during `init`, as
    Haiku's does; `lax.while_loop` runs there too.

    >>> int(while_loop(lambda x: x < 100, lambda x: 2 * x, 1))
    128
    """

    def condition(value: Any) -> Any:
        if FRAME.get() is None:
            return cond_fun(value)
        with scratch_names():
            closure = Trace().run(lambda: cond_fun(value), ())
        if closure.writes:
            raise ValueError(
                f"The condition of while_loop changes {next(iter(closure.writes)).name!r}. Set "
                "state and draw keys in the body, and carry what the condition needs."
            )
        return closure()

    with full_reserve():
        return looping.while_loop(condition, as_body(body_fun), init_val)


@functools.wraps(while_loop, assigned=["__doc__"])
def while_loop_outside_init(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    # This is `refnn.while_loop`. Haiku's refuses what JAX's, and so `lax.while_loop`, allows.
    if initializing():
        raise ValueError(
            "while_loop can't initialize a model, since its body may never run. Call the body "
            "once instead `if running_init()`, or, if it makes no parameter, use `lax.while_loop`."
        )
    return while_loop(cond_fun, body_fun, init_val)


def cond(
    pred: Any, true_fun: Any, false_fun: Any, *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """Return `true_fun(*operands)` if the scalar `pred` is nonzero, else `false_fun(*operands)`.

    Both are traced, and one is run. Raises TypeError unless they agree in the structure, shapes
    and dtypes of their results, and of the parameters and state that they make or set. The older
    `cond(pred, true_operand, true_fun, false_operand, false_fun)` works too.

    >>> float(cond(False, jnp.sin, jnp.cos, 0.0))
    1.0
    """
    if len(operands) == 2 and callable(false_fun) and callable(operands[1]):
        (a, b), on_true, on_false = _arrays((true_fun, operands[0])), false_fun, operands[1]
        return cond(pred, lambda: on_true(a), lambda: on_false(b))
    if pred is None or jnp.shape(pred):
        raise TypeError(
            f"The predicate of cond must be one boolean or number, not {describe(pred)}. Reduce "
            "it with `.any()` or `.all()`, or choose element by element with `where`."
        )
    index = (as_array(pred) == 0).astype(jnp.int32)
    return _choose("cond", index, [true_fun, false_fun], operands, operand)


def switch(
    index: Any, branches: Sequence[Function], *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """Return `branches[index](*operands)`, for an integer scalar that is clamped to their range.

    The branches must agree as those of `cond` do. Raises ValueError if there is none.

    >>> float(switch(7, [jnp.sin, jnp.cos, jnp.negative], 2.0))
    -2.0
    """
    index, branches = _integer("The index of switch", index), list(branches)
    if not branches:
        raise ValueError("switch needs at least one branch, but got none.")
    return _choose("switch", index, branches, operands, operand)


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Any = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    *,
    split_rng: bool | None = None,
) -> Callable[..., Any]:
    """Return a function that applies `fun` to every row of its arguments at once.

    `in_axes` and `out_axes` give the axis of rows, or None for a value that all rows share: one
    for all, or a tree that matches the top of the values. Keyword arguments are mapped on axis 0.
    Rows share parameters and state, and random keys unless `split_rng`. There are no collectives,
    so the axis names are ignored. Raises ValueError if the arguments disagree on the number of
    rows, or if a parameter or a state entry is given a value that differs from row to row.

    >>> vmap(jnp.dot, in_axes=(0, None))(jnp.eye(2), jnp.array([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    if not callable(fun):
        raise TypeError(f"vmap takes a function, as in vmap(f)(xs), but got {fun!r}.")
    if axis_size is None and not tree.leaves(in_axes):
        raise ValueError(
            f"vmap of {getattr(fun, '__name__', fun)} has nothing to map: in_axes is {in_axes}. "
            "Name an axis there, or give the number of rows as axis_size."
        )

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        rows = Rows(args, kwargs, in_axes, axis_size)
        arrays = list(rows.arrays.values())

        def with_own_key(key: Array, *row: Array) -> Any:
            with with_rng(key):
                return rows.call(fun, row)

        # Haiku's vmap, which requires `split_rng`, gives its names back. JAX's uses them up.
        with nullcontext() if split_rng is None else scratch_names(), keys_restored_on_error():
            if not split_rng or FRAME.get() is None:
                return map_rows(lambda *row: rows.call(fun, row), arrays, rows.size, out_axes)
            keys = next_rng_keys(rows.size) if rows.size else jnp.zeros((0, 2), jnp.uint32)
            return map_rows(with_own_key, [keys, *arrays], rows.size, out_axes)

    return mapped


def _writes(function: Function) -> bool:
    """Say whether `function` would make or change an entry, or draw a key."""
    with scratch_names():
        return bool(Trace().run(function, ()).writes)


def _choose(
    name: str, index: Array, branches: list[Function], operands: tuple[Any, ...], operand: Any
) -> Any:
    if operand is not _NO_OPERAND:
        if operands:
            raise ShapeError(f"{name} takes `operand=` or operands by position, but got both.")
        operands = (operand,)
    if not all(callable(branch) for branch in branches):
        raise TypeError(f"The branches of {name} must be functions, but they are {branches}.")
    operands = _arrays(operands)
    with full_reserve():
        bodies = [functools.partial(as_body(branch), *operands) for branch in branches]
        return branching.switch(index, bodies, name)


def _arrays(values: Any) -> Any:
    return tree.map(as_array, values)


def _integer(what: str, value: Any) -> Array:
    array = as_array(value)
    if array.shape or array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be one integer, not {array.type}.")
    return array
