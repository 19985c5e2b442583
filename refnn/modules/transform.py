"""`transform` runs a function in a new context on every call, which makes it pure.

`init` starts from empty stores and returns what was put in them. `apply` starts from the stores
that it is given. Neither keeps anything, so `grad` and `jit` can treat both as plain functions.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

from refnn import tree
from refnn.core.array import Array
from refnn.core.interceptors import Function
from refnn.modules.context import new_context
from refnn.modules.errors import NonEmptyStateError, describe
from refnn.modules.sequence import PRNGSequence, is_key, is_seed, is_sequence_state
from refnn.modules.store import Params, State, flatten

Rng = Array | int | None
Out = Any  # In the signatures that `inspect` shows, this becomes what the function returns.


class Transformed(NamedTuple):
    """`init(rng, *args) -> params` and `apply(params, rng, *args) -> out`."""

    init: Callable[..., Any]
    apply: Callable[..., Any]


class TransformedWithState(NamedTuple):
    """`init(rng, *args) -> params, state` and `apply(params, state, rng, *args) -> out, state`."""

    init: Callable[..., Any]
    apply: Callable[..., Any]


class MultiTransformed(NamedTuple):
    """Like `Transformed`, but `apply` is a tree of functions that share the parameters."""

    init: Callable[..., Any]
    apply: Any


class MultiTransformedWithState(NamedTuple):
    """Like `TransformedWithState`, but `apply` is a tree of functions."""

    init: Callable[..., Any]
    apply: Any


Pair = TypeVar(
    "Pair", Transformed, TransformedWithState, MultiTransformed, MultiTransformedWithState
)


def transform_with_state(f: Function) -> TransformedWithState:
    """Turn `f`, which may use modules, parameters, state and keys, into two pure functions.

    `rng` is a key or a seed, or None if nothing is drawn. Either function raises TypeError for
    params or state that aren't mappings, and ValueError for any other `rng`.

    >>> import refnn as hk
    >>> def count():
    ...     hk.set_state("n", hk.get_state("n", [], init=lambda *_: 0) + 1)
    >>> counter = hk.transform_with_state(count)
    >>> params, state = counter.init(None)
    >>> state, counter.apply(params, state, None)[1]
    ({'~': {'n': 0}}, {'~': {'n': 1}})
    """
    if not callable(f):
        raise TypeError(
            f"Only a function can be transformed, and this is {describe(f)}. Pass the function "
            "that builds and calls the modules: `transform(lambda x: Linear(10)(x))`."
        )

    def init(rng: Rng, *args: Any, **kwargs: Any) -> tuple[Params, State]:
        _check_arguments("init", rng=rng)
        with new_context(rng=rng) as context:
            f(*args, **kwargs)
        return context.collect_params(), context.collect_initial_state()

    def apply(
        params: Params | None, state: State | None, rng: Rng, *args: Any, **kwargs: Any
    ) -> tuple[Out, State]:
        _check_arguments("apply", params=params, state=state, rng=rng)
        with new_context(params=params or {}, state=state, rng=rng) as context:
            out = f(*args, **kwargs)
        return out, context.collect_state()

    return TransformedWithState(_signed(init, f), _signed(apply, f))


def transform(f: Function, *, apply_rng: bool = True) -> Transformed:
    """`transform_with_state` for a function without state. If it has any, ValueError.

    >>> import refnn as hk
    >>> model = hk.transform(lambda x: x * hk.get_parameter("w", [], init=hk.numpy.ones))
    >>> params = model.init(None, 3.0)
    >>> float(hk.grad(model.apply)(params, None, 3.0)["~"]["w"])
    3.0
    """
    if not apply_rng:
        raise ValueError("`apply_rng` must be true. Use `without_apply_rng(transform(f))` instead.")
    return without_state(transform_with_state(f))


def without_state(f: TransformedWithState) -> Transformed:
    """Drop `state` from both functions. They raise ValueError if any is made."""
    _check_pair("without_state", f, TransformedWithState)

    def init(rng: Rng, *args: Any, **kwargs: Any) -> Params:
        params, state = f.init(rng, *args, **kwargs)
        _check_stateless(state)
        return cast(Params, params)

    def apply(params: Params | None, rng: Rng, *args: Any, **kwargs: Any) -> Out:
        _check_keywords("state", kwargs)
        _check_arguments("apply", params=params, rng=rng)
        out, state = f.apply(params, None, rng, *args, **kwargs)
        _check_stateless(state)
        return out

    return Transformed(_signed(init, _original(f)), _signed(apply, _original(f)))


def with_empty_state(f: Transformed) -> TransformedWithState:
    """Add a `state` that is ignored on the way in and empty on the way out."""
    _check_pair("with_empty_state", f, Transformed)

    def init(rng: Rng, *args: Any, **kwargs: Any) -> tuple[Params, State]:
        return f.init(rng, *args, **kwargs), {}

    def apply(
        params: Params | None, state: State | None, rng: Rng, *args: Any, **kwargs: Any
    ) -> tuple[Out, State]:
        _check_arguments("apply", params=params, state=state, rng=rng)
        return f.apply(params, rng, *args, **kwargs), {}

    return TransformedWithState(_signed(init, _original(f)), _signed(apply, _original(f)))


def without_apply_rng(f: Pair) -> Pair:
    """Drop `rng` from `apply`, for a model that draws keys only to initialize."""
    stateful = TransformedWithState, MultiTransformedWithState
    _check_pair("without_apply_rng", f, Transformed, MultiTransformed, *stateful)

    def without_rng(full: Function) -> Function:
        def apply(params: Params | None, *args: Any, **kwargs: Any) -> Out:
            _check_keywords("rng", kwargs)
            _check_arguments("apply", params=params)
            return full(params, None, *args, **kwargs)

        def apply_with_state(
            params: Params | None, state: State | None, *args: Any, **kwargs: Any
        ) -> tuple[Out, State]:
            _check_keywords("rng", kwargs)
            _check_arguments("apply", params=params, state=state)
            out, new_state = full(params, state, None, *args, **kwargs)
            return out, new_state

        return _signed(apply_with_state if isinstance(f, stateful) else apply, _original(f))

    return f._replace(apply=tree.map(without_rng, f.apply))


def _original(pair: Pair) -> Function | None:
    return getattr(pair.init, "original", None)


def _signed(pure: Function, original: Function | None) -> Function:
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


def _check_arguments(function: str, **leading: Any) -> None:
    """Check the `leading` arguments of `init` or `apply`, which are easy to get out of order."""
    for name, value in leading.items():
        if value is None or (_is_rng(value) if name == "rng" else isinstance(value, Mapping)):
            continue
        usage = f"The call is `{function}({', '.join(leading)}, *args, **kwargs)`."
        if name == "rng":
            hint = "If no keys are drawn, pass None."
            if isinstance(value, Mapping) and function == "apply" and "state" not in leading:
                hint = "To pass state, use `transform_with_state`."
            raise ValueError(
                f"rng must be a key or an integer seed, but it is {describe(value)}. {usage} {hint}"
            )
        hint = "Pass what `init` returned."
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping):
            hint = "With state, `init` and `apply` return pairs: `params, state = init(...)`."
        raise TypeError(f"{name} must be a mapping, but it is {describe(value)}. {usage} {hint}")


def _is_rng(value: object) -> bool:
    if is_key(value) or is_seed(value):
        return True
    return isinstance(value, PRNGSequence) or is_sequence_state(value)


def _check_keywords(dropped: str, kwargs: dict[str, Any]) -> None:
    if dropped in kwargs:
        raise TypeError(
            f"This `apply` takes no `{dropped}`. If your function has an argument of that name, "
            "pass it by position."
        )


def _check_stateless(state: State) -> None:
    if state:
        raise NonEmptyStateError(
            f"The function has state ({', '.join(map(repr, list(flatten(state))[:3]))}), which "
            "would be lost. Use `transform_with_state`, and pass the state from call to call."
        )


def _check_pair(user: str, pair: object, *kinds: type) -> None:
    if not isinstance(pair, kinds):
        raise ValueError(
            f"`{user}` takes a {' or a '.join(kind.__name__ for kind in kinds)}, but got a "
            f"{type(pair).__name__}. Pass it the result of a transform."
        )
