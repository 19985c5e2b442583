"""Parameters and state are asked for by name, and made the first time.

A read goes: look in the store; if nothing is there, run the creators and store the result; if it
is a Variable, read it; then run the getters.
"""

import difflib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array, read_variables
from refnn.core.interceptors import InterceptorStack
from refnn.modules import hooks
from refnn.modules.context import LIFTED_PREFIX, Context, Frame, current_frame
from refnn.modules.errors import MissingRNGError, describe
from refnn.modules.hooks import DO_NOT_STORE, GetterContext, Init, SetterContext
from refnn.modules.store import ABSENT, Bundles, Store, flatten


def get_parameter(
    name: str, shape: Sequence[int], dtype: Any = None, init: Init | None = None
) -> Array:
    """Return the running module's parameter `name`, made by `init(shape, dtype)` if it is new.

    `dtype` (float32 by default) and `init` matter only then. Raises ValueError if the value
    doesn't have `shape`, or if it is new and there is no `init` or this is `apply`.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     w = hk.get_parameter("w", [3], init=hk.numpy.zeros)
    ...     w is hk.get_parameter("w", [3])
    True
    """
    frame = current_frame("get_parameter")
    path = frame.path
    value: Any = frame.context.params.get(path, name)
    is_new = value is ABSENT or value is None
    if is_new or hooks.PARAMETER_GETTERS:
        request = _request(frame, name, shape, jnp.float32 if dtype is None else dtype, init)
        if is_new:
            value = _new_parameter(frame.context, path, name, request)
        value = hooks.PARAMETER_GETTERS.around(_unchanged, request)(read_variables(value))
    else:
        value = read_variables(value)
    _check_shape(value, shape, path, name)
    return value  # type: ignore[no-any-return]


def get_state(
    name: str,
    shape: Sequence[int] | None = None,
    dtype: Any = jnp.float32,
    init: Init | None = None,
) -> Any:
    """Return the running module's state entry `name`, made by `init(shape, dtype)` if it is new.

    The entry may be any tree, and its shape isn't checked. Raises ValueError if it is new and
    `init`, `shape` or `dtype` is None.
    """
    frame = current_frame("get_state")
    path = frame.path
    value = frame.context.state.get(path, name)
    if value is ABSENT or hooks.STATE_GETTERS:
        request = _request(frame, name, shape, dtype, init)
        if value is ABSENT:
            value = _new_state(frame.context, path, name, request)
        return hooks.STATE_GETTERS.around(_unchanged, request)(read_variables(value))
    return read_variables(value)


def set_state(name: str, value: Any) -> None:
    """Make or replace the running module's state entry `name`.

    `init` returns the first value that an entry had, and `apply` the last.
    """
    frame = current_frame("set_state")
    path = frame.path
    full_name = _full_name(path, name)
    if hooks.STATE_SETTERS:
        dtypes = tree.map(lambda leaf: getattr(leaf, "dtype", None), value)
        shapes = tree.map(lambda leaf: getattr(leaf, "shape", None), value)
        request = SetterContext(full_name, frame.module, dtypes, shapes, _lifted_prefix(frame))
        value = hooks.STATE_SETTERS.around(_unchanged, request)(value)
    if value is not DO_NOT_STORE:
        frame.context.write_state(path, name, value)


def get_params() -> Bundles:
    """Every parameter of the context so far, as it is stored: no getter runs."""
    return current_frame("get_params").context.collect_params()


def get_initial_state() -> Bundles:
    """The first value of every state entry of the context so far. No getter runs."""
    return current_frame("get_initial_state").context.collect_initial_state()


def get_current_state() -> Bundles:
    """The latest value of every state entry of the context. No getter runs."""
    return current_frame("get_current_state").context.collect_state()


def _request(
    frame: Frame, name: str, shape: Sequence[int] | None, dtype: Any, init: Init | None
) -> GetterContext:
    full_name = _full_name(frame.path, name)
    return GetterContext(full_name, frame.module, dtype, shape, init, _lifted_prefix(frame))


def _lifted_prefix(frame: Frame) -> str | None:
    return (LIFTED_PREFIX.get() or None) if frame.context.initializing else None


def _full_name(path: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"The name comes first and is a string, but this is {describe(name)}.")
    return f"{path}/{name}"


def _unchanged(value: Any) -> Any:
    return value


def _create(creators: InterceptorStack, request: GetterContext) -> Any:
    def initialize(shape: Sequence[int], dtype: Any, init: Init | None) -> Any:
        if init is None:
            raise ValueError(
                f"{request.full_name!r} is new, so it needs an initializer. Pass one by keyword, "
                "such as `init=refnn.numpy.zeros`: the third argument is the dtype."
            )
        if not callable(init):
            raise TypeError(
                f"The initializer of {request.full_name!r} is {describe(init)}, not a function of "
                "shape and dtype. For a fixed value use `refnn.initializers.Constant(value)`."
            )
        return init(shape, dtype)

    create = creators.around(initialize, request)
    return create(request.original_shape, request.original_dtype, request.original_init)


def _new_parameter(context: Context, path: str, name: str, request: GetterContext) -> Any:
    if not isinstance(context.params, Store):
        # A parameter is rightly missing if a creator kept it out of the store during `init`.
        with suppress(MissingRNGError):
            creators = hooks.PARAMETER_CREATORS
            if creators.in_force and _create(creators, request) is DO_NOT_STORE:
                return DO_NOT_STORE
        raise _missing_parameter(context, path, name)

    value = _create(hooks.PARAMETER_CREATORS, request)
    if value is None:
        raise ValueError(
            f"The parameter {request.full_name!r} can't be None. Its initializer, and every "
            "creator, must return the value."
        )
    if value is not DO_NOT_STORE:
        context.params.put(path, name, value)
    return value


def _new_state(context: Context, path: str, name: str, request: GetterContext) -> Any:
    if request.original_init is None:
        raise ValueError(
            f"There is no state {request.full_name!r}. Give `get_state` a shape and an `init`, or "
            "pass `apply` the state that `init` returned. If the entry is made only in training, "
            "initialize in training mode."
        )
    if request.original_shape is None or request.original_dtype is None:
        raise ValueError(
            f"The state {request.full_name!r} is new, so its `init` needs a shape and a dtype: "
            f"`get_state({name!r}, shape, dtype, init)`."
        )
    value = _create(hooks.STATE_CREATORS, request)
    if value is not DO_NOT_STORE:
        context.write_state(path, name, value)
    return value


def _check_shape(value: Any, shape: Sequence[int], path: str, name: str) -> None:
    try:
        wanted = tuple(shape)
    except TypeError:
        raise TypeError(
            f"The shape of '{path}/{name}' must be a sequence, such as [3] or [], not {shape!r}."
        ) from None
    if getattr(value, "shape", None) != wanted:
        raise ValueError(
            f"The parameter '{path}/{name}' should be an array of shape {wanted}, but it is "
            f"{describe(value)}. Inputs must have the sizes that they had when it was made, and "
            "initializers and getters must keep to the shape that is asked for."
        )


def _missing_parameter(context: Context, path: str, name: str) -> ValueError:
    given = list(flatten(context.collect_params()))
    if context.state.get(path, name) is not ABSENT:
        hint = "The state has an entry of that name: are params and state swapped?"
    elif near := difflib.get_close_matches(f"{path}/{name}", given, cutoff=0):
        hint = f"The nearest names are {', '.join(map(repr, near))}."
    else:
        hint = "They hold no parameter at all."
    return ValueError(
        f"The parameter '{path}/{name}' is not among the params given. {hint} Parameters are made "
        "only by `init`: pass what it returned, and have it build every module that `apply` does, "
        "in the same order."
    )
