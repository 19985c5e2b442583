"""An entry is all that the suite knows of one operation. Its cases follow from it."""

import pkgutil
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from refnn.conformance.operations.errors import Bound
from refnn.conformance.operations.errors import Function as Function
from refnn.conformance.operations.recipes import Call, Recipe

JaxArray: TypeAlias = Any  # JAX needn't be installed


class Entry(NamedTuple):
    # The calls to try. A gradient that takes `(g, *args, *results)` is tried on its operation's.
    recipe: Recipe | None
    # The operation again, without the reference. That of an elementwise one takes Python numbers,
    # that of another primitive arrays of them, and that of a composite float64 arrays.
    oracle: Function
    bound: Bound
    jax: Function | None = None  # JAX's equivalent, if its results are recorded
    signed_zeros: bool = False  # whether IEEE 754 says which sign a zero result has
    has_slope: bool = True  # whether it maps floats to floats, with a derivative that is its slope
    gradient_at_edges: bool = False  # whether JAX's is recorded there too, as for ties and kinks
    needs_format: bool = False  # whether the oracle takes its argument's dtype, as `source`
    long_sums: Sequence[Call] = ()  # each makes at least SUMS sums, of at most TERMS terms


class Lazy:
    """A name in another package, which is imported when it is called: only the recorder does that.

    >>> Lazy("os").path.join("a")
    'a'
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "Lazy":
        if name.startswith("_"):
            raise AttributeError(name)
        return Lazy(f"{self._name}.{name}")

    def resolve(self) -> Function:
        found: Function = pkgutil.resolve_name(self._name)
        return found

    def __call__(self, *args: object, **kwargs: object) -> JaxArray:
        return self.resolve()(*args, **kwargs)


jax, jnp, lax, optax = map(Lazy, ["jax", "jax.numpy", "jax.lax", "optax"])
