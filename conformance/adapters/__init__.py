"""A case reaches a framework only through an adapter, so one case can judge any framework."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

# What a case may ask for, each with the module of refnn that plays the part.
NAMESPACES = {
    "hk": "refnn",
    "jax": "refnn",
    "jnp": "refnn.numpy",
    "optax": "refnn.optim",
    "variables": "refnn.variables",
    "mixed_precision": "refnn.mixed_precision",
    "distribute": "refnn.distribute",
    "checkpoint": "refnn.checkpoint",
    "quant": "refnn.quant",
    "tl": "refnn.stack",
}


@dataclass(frozen=True)
class Adapter:
    """A framework, as the cases see it.

    `namespaces` maps "hk", "jax", "jnp", "optax" and "tl" to objects that have the public names of
    Haiku, JAX, `jax.numpy`, Optax and Trax's layers; and "variables", "mixed_precision",
    "distribute", "checkpoint" and "quant" to objects like refnn's modules of those names. A case
    that asks for a missing one is skipped.

    `chapters` confines a run to those chapters of the spec, `versions` names what was tested in
    the report, and `ignored_warnings` are pytest filters for warnings that needn't fail a case.
    """

    name: str
    namespaces: Mapping[str, Any]
    chapters: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    ignored_warnings: tuple[str, ...] = ()


class _OwnNamespaces(Mapping[str, Any]):
    """Imports a module when a case first asks for it, so a run loads only what it tests."""

    def __getitem__(self, name: str) -> Any:
        return import_module(NAMESPACES[name])

    def __iter__(self) -> Iterator[str]:
        return iter(NAMESPACES)

    def __len__(self) -> int:
        return len(NAMESPACES)


def own_adapter() -> Adapter:
    """The adapter for refnn itself."""
    return Adapter("refnn", _OwnNamespaces())
