"""Help for testing code that must run inside a context."""

import functools
from collections.abc import Callable

from refnn import random
from refnn.core.array import Array
from refnn.core.typing import Function
from refnn.modules.transform import transform_with_state

__all__ = ["transform_and_run"]


def transform_and_run(
    f: Function | None = None,
    seed: int | None = 42,
    run_apply: bool = True,
    jax_transform: Callable[[Function], Function] | None = None,
    *,
    map_rng: Callable[[Array], Array] | None = None,
) -> Function:
    """Decorate `f` so that a call runs `init`, then `apply`, and returns what `apply` gives.

    `init` gets the key of `seed` and `apply` that of `seed + 1`, each passed through `map_rng`;
    with `seed=None` they get none. `jax_transform`, such as `jit`, wraps both. With
    `run_apply=False` only `init` runs, and the result is None. Without `f`, returns the decorator.

    >>> import refnn as hk
    >>> @hk.testing.transform_and_run
    ... def test_mode():
    ...     print("init" if hk.running_init() else "apply")
    >>> test_mode()
    init
    apply
    """
    if f is None:
        return lambda f: transform_and_run(f, seed, run_apply, jax_transform, map_rng=map_rng)

    def key(offset: int) -> Array | None:
        if seed is None:
            return None
        made = random.PRNGKey(seed + offset)
        return map_rng(made) if map_rng else made

    @functools.wraps(f)
    def run(*args: object, **kwargs: object) -> object:
        # The arguments are closed over, since a test's `self` is no array for `jit` to trace.
        init, apply = transform_with_state(lambda: f(*args, **kwargs))
        if jax_transform:
            init, apply = jax_transform(init), jax_transform(apply)
        params, state = init(key(0))
        return apply(params, state, key(1))[0] if run_apply else None

    return run
