"""Parameters and state have two levels: `{"mlp/~/linear_0": {"w": ...}}`.

The first is a module's path, and leads to that module's *bundle* of entries, by name.
"""

from collections.abc import Mapping, MutableMapping

from refnn.core.array import Array
from refnn.core.typing import PyTree

Params = Mapping[str, Mapping[str, Array]]
"""Parameters, by module path and then by name."""
State = Mapping[str, Mapping[str, Array]]
"""State entries, by module path and then by name."""
MutableParams = MutableMapping[str, MutableMapping[str, Array]]
"""`Params` that the receiver may change."""
MutableState = MutableMapping[str, MutableMapping[str, Array]]
"""`State` that the receiver may change."""

Bundles = dict[str, dict[str, PyTree]]


def flatten(bundles: Params) -> dict[str, PyTree]:
    """The same entries on one level, as `{"path/name": value}`."""
    return {
        f"{path}/{name}": value
        for path, bundle in bundles.items()
        for name, value in bundle.items()
    }
