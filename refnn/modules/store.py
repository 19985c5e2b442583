"""A store files values under a module's path and a name: `{"mlp/~/linear_0": {"w": ...}}`.

Each entry that can change is a cell, so the transformations of the engine handle it without
knowing what a module is. The cell holds `()` until the entry is made and `(value,)` afterwards:
making an entry is then just a write, which `eval_shape` drops and `remat` keeps.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any

from refnn.core import interpreter
from refnn.core.array import Array
from refnn.core.cell import Cell

Params = Mapping[str, Mapping[str, Array]]
"""Parameters, by module path and then by name."""
State = Mapping[str, Mapping[str, Array]]
"""State entries, by module path and then by name."""
MutableParams = MutableMapping[str, MutableMapping[str, Array]]
"""`Params` that the receiver may change."""
MutableState = MutableMapping[str, MutableMapping[str, Array]]
"""`State` that the receiver may change."""

Bundles = dict[str, dict[str, Any]]

ABSENT = object()  # None won't do, since it is a legal state.


class FrozenStore:
    """A copy of the `given` values, to read."""

    def __init__(self, given: Params) -> None:
        # People keep other things beside their modules' bundles. No path leads to those.
        self.given: Bundles = {
            path: dict(bundle) for path, bundle in given.items() if isinstance(bundle, Mapping)
        }

    def get(self, path: str, name: str) -> Any:
        """The value of an entry, or ABSENT."""
        bundle = self.given.get(path)
        return ABSENT if bundle is None else bundle.get(name, ABSENT)

    def collect(self, prefix: str = "") -> Bundles:
        """Every entry whose path starts with `prefix`, in new dicts."""
        bundles = self.given.items()
        return {path: dict(bundle) for path, bundle in bundles if str(path).startswith(prefix)}


class Store(FrozenStore):
    """Starts from the `given` values, and can be written to."""

    def __init__(self, given: Params) -> None:
        super().__init__(given)
        self._cells: dict[tuple[str, str], Cell] = {}
        # A cell first needed inside a traced function must still outlive that trace.
        self._home = interpreter.current().bottom

    def get(self, path: str, name: str) -> Any:
        held = self._cell(path, name).get()
        return held[0] if held else ABSENT

    def put(self, path: str, name: str, value: Any) -> None:
        """Make or replace an entry."""
        if self.get(path, name) is not value:  # Under `vmap`, a branch's every write is mapped.
            self._cell(path, name).set((value,))

    def collect(self, prefix: str = "") -> Bundles:
        bundles = super().collect(prefix)
        for (path, name), cell in list(self._cells.items()):
            if path.startswith(prefix) and (held := cell.get()):
                bundles.setdefault(path, {})[name] = held[0]
        return bundles

    def _cell(self, path: str, name: str) -> Cell:
        cell = self._cells.get((path, name))
        if cell is None:
            value = super().get(path, name)
            held = () if value is ABSENT else (value,)
            cell = Cell(held, name=f"{path}/{name}", home=self._home)
            cell = self._cells.setdefault((path, name), cell)  # Another thread may have won.
        return cell


def flatten(bundles: Params) -> dict[str, Any]:
    """The same entries on one level, as `{"path/name": value}`."""
    return {
        f"{path}/{name}": value
        for path, bundle in bundles.items()
        for name, value in bundle.items()
    }
