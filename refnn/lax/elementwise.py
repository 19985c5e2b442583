"""Functions of each element on its own. None converts an integer to a float."""

from refnn import numpy as jnp
from refnn import ops, tree
from refnn.core import identities
from refnn.core.array import Array
from refnn.core.typing import ArrayLike, PyTree


def stop_gradient(x: PyTree) -> PyTree:
    """Return the tree `x` with the same values, which differentiation treats as constants.

    >>> refnn.grad(lambda x: x * stop_gradient(x))(3.0).item()
    3.0
    """
    return tree.map(lambda leaf: identities.stop_gradient(jnp.asarray(leaf)), x)


def rsqrt(x: ArrayLike) -> Array:
    """1 / sqrt(x). Integers raise TypeError."""
    return ops.rsqrt(jnp.asarray(x))


def erf(x: ArrayLike) -> Array:
    """The error function. Integers raise TypeError."""
    return ops.erf(jnp.asarray(x))
