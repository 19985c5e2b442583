"""The other pairs of `init` and `apply` are `transform_with_state` with an argument dropped.

`transform` has no state, and `without_apply_rng` takes the keys from `apply`.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar, cast

from refnn import tree
from refnn.core.typing import Function, PyTree
from refnn.modules.bundles import Params, State, flatten
from refnn.modules.errors import NonEmptyStateError
from refnn.modules.transform import (
    Out,
    Rng,
    TransformedWithState,
    check_arguments,
    transform_with_state,
    with_signature,
)


class Transformed(NamedTuple):
    """`init(rng, *args) -> params` and `apply(params, rng, *args) -> out`."""

    init: Function
    apply: Function


class MultiTransformed(NamedTuple):
    """Like `Transformed`, but `apply` is a tree of functions that share the parameters."""

    init: Function
    apply: PyTree


class MultiTransformedWithState(NamedTuple):
    """Like `TransformedWithState`, but `apply` is a tree of functions."""

    init: Function
    apply: PyTree


Pair = TypeVar(
    "Pair", Transformed, TransformedWithState, MultiTransformed, MultiTransformedWithState
)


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

    def init(rng: Rng, *args: object, **kwargs: object) -> Params:
        params, state = f.init(rng, *args, **kwargs)
        _check_stateless(state)
        return cast(Params, params)

    def apply(params: Params | None, rng: Rng, *args: object, **kwargs: object) -> Out:
        _check_keywords("state", kwargs)
        check_arguments("apply", params=params, rng=rng)
        out, state = f.apply(params, None, rng, *args, **kwargs)
        _check_stateless(state)
        return out

    return Transformed(with_signature(init, _original(f)), with_signature(apply, _original(f)))


def with_empty_state(f: Transformed) -> TransformedWithState:
    """Add a `state` that is ignored on the way in and empty on the way out."""
    _check_pair("with_empty_state", f, Transformed)

    def init(rng: Rng, *args: object, **kwargs: object) -> tuple[Params, State]:
        return f.init(rng, *args, **kwargs), {}

    def apply(
        params: Params | None, state: State | None, rng: Rng, *args: object, **kwargs: object
    ) -> tuple[Out, State]:
        check_arguments("apply", params=params, state=state, rng=rng)
        return f.apply(params, rng, *args, **kwargs), {}

    return TransformedWithState(
        with_signature(init, _original(f)), with_signature(apply, _original(f))
    )


def without_apply_rng(f: Pair) -> Pair:
    """Drop `rng` from `apply`, for a model that draws keys only to initialize."""
    stateful = TransformedWithState, MultiTransformedWithState
    _check_pair("without_apply_rng", f, Transformed, MultiTransformed, *stateful)

    def without_rng(full: Function) -> Function:
        def apply(params: Params | None, *args: object, **kwargs: object) -> Out:
            _check_keywords("rng", kwargs)
            check_arguments("apply", params=params)
            return full(params, None, *args, **kwargs)

        def apply_with_state(
            params: Params | None, state: State | None, *args: object, **kwargs: object
        ) -> tuple[Out, State]:
            _check_keywords("rng", kwargs)
            check_arguments("apply", params=params, state=state)
            out, new_state = full(params, state, None, *args, **kwargs)
            return out, new_state

        return with_signature(apply_with_state if isinstance(f, stateful) else apply, _original(f))

    return f._replace(apply=tree.map(without_rng, f.apply))


def _original(pair: Pair) -> Function | None:
    return getattr(pair.init, "original", None)


def _check_keywords(dropped: str, kwargs: Mapping[str, object]) -> None:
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
