"""A transform runs a function in a new context on every call, which makes it pure.

`init` starts from empty stores and returns what was put in them. `apply` starts from the stores
that it is given. Neither keeps anything, so `grad` and `jit` can treat both as plain functions.

>>> import refnn as hk
>>> def count():
...     hk.set_state("n", hk.get_state("n", [], init=lambda *_: 0) + 1)
>>> counter = transform_with_state(count)
>>> params, state = counter.init(None)
>>> state, counter.apply(params, state, None)[1]
({'~': {'n': 0}}, {'~': {'n': 1}})
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from refnn.core.array import Array
from refnn.core.typing import Function
from refnn.modules import errors
from refnn.modules.bundles import Params, State
from refnn.modules.context import new_context
from refnn.modules.sequence import is_rng

Rng = Array | int | None
Out = Any  # In the signatures that `inspect` shows, this becomes what the function returns.


class TransformedWithState(NamedTuple):
    """`init(rng, *args) -> params, state` and `apply(params, state, rng, *args) -> out, state`."""

    init: Function
    apply: Function


def transform_with_state(f: Function) -> TransformedWithState:
    """Turn `f`, which may use modules, parameters, state and keys, into two pure functions.

    `rng` is a key or a seed, or None if nothing is drawn. Either function raises TypeError for
    params or state that aren't mappings, and ValueError for any other `rng`.
    """
    if not callable(f):
        raise errors.not_a_function(f)

    def init(rng: Rng, *args: object, **kwargs: object) -> tuple[Params, State]:
        check_arguments("init", rng=rng)
        with new_context(rng=rng) as context:
            f(*args, **kwargs)
        return context.collect_params(), context.collect_initial_state()

    def apply(
        params: Params | None, state: State | None, rng: Rng, *args: object, **kwargs: object
    ) -> tuple[Out, State]:
        check_arguments("apply", params=params, state=state, rng=rng)
        with new_context(params=params or {}, state=state, rng=rng) as context:
            out = f(*args, **kwargs)
        return out, context.collect_state()

    return TransformedWithState(with_signature(init, f), with_signature(apply, f))


def with_signature(pure: Function, original: Function | None) -> Function:
    """Show `inspect`, and so `jit`, the arguments of `original` in place of `*args, **kwargs`."""
    if original is not None:
        vars(pure)["original"] = original
        with suppress(ValueError):  # It has no signature, or one that clashes with ours.
            ours, theirs = inspect.signature(pure), inspect.signature(original)
            out = Any if theirs.return_annotation is theirs.empty else theirs.return_annotation
            returns = {Out: out, tuple[Out, State]: tuple[out, State]}  # type: ignore[valid-type]
            vars(pure)["__signature__"] = inspect.Signature(
                [*list(ours.parameters.values())[:-2], *theirs.parameters.values()],
                return_annotation=returns.get(ours.return_annotation, ours.return_annotation),
            )
    return pure


def check_arguments(function: str, **leading: object) -> None:
    """Check the `leading` arguments of `init` or `apply`, which are easy to get out of order."""
    for name, value in leading.items():
        if not (value is None or (is_rng(value) if name == "rng" else isinstance(value, Mapping))):
            raise errors.misplaced_argument(function, leading, name)
