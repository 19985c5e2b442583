"""A case reaches a framework only through an adapter, so one case can judge any framework."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

# What a case may ask for, each with the module of refnn that plays the part.
NAMESPACES = {"hk": "refnn", "jax": "refnn", "jnp": "refnn.numpy", "optax": "refnn.optim"}


@dataclass(frozen=True)
class Adapter:
    """A framework, as the cases see it.

    `namespaces` maps "hk", "jax", "jnp" and "optax" to objects that have the public names of
    Haiku, JAX, `jax.numpy` and Optax. A case that asks for a missing one is skipped.
    """

    name: str
    namespaces: Mapping[str, Any]


def own_adapter() -> Adapter:
    """The adapter for refnn itself."""
    return Adapter("refnn", {name: import_module(module) for name, module in NAMESPACES.items()})
