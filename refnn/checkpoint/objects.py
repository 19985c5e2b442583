"""Objects that change are restored in place: check everything, read it, and only then write.

The file is an ordinary checkpoint, with a dict of the objects' variables by name.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from refnn.checkpoint import matching
from refnn.checkpoint.copies import Copies, checksum
from refnn.checkpoint.files import Contents, FileName, file_name, opened
from refnn.checkpoint.layout import Tensor
from refnn.checkpoint.matching import Leaves, listing
from refnn.checkpoint.nodes import Place, label, places, rebuild
from refnn.checkpoint.trees import save
from refnn.core.array import Array, from_host
from refnn.core.errors import TracedValueError
from refnn.core.interpreter import EVALUATE, current
from refnn.core.typing import PyTree
from refnn.distribute.replicas import current_replica
from refnn.variables import Variable

_COUNTER = "save_counter"

Writes = list[tuple[Variable, Array]]


class Checkpoint:
    """Saves and restores its attributes, which start as the keyword arguments.

    Each is a tree whose leaves are Variables, other Checkpoints, or objects that have
    `state_variables()`, such as optimizers and loss scales. Any other leaf raises ValueError.
    """

    __slots__ = ("__dict__", "_saves")  # so that `vars` has the objects alone

    def __init__(self, **objects: PyTree) -> None:
        if taken := [name for name in objects if hasattr(Checkpoint, name)]:
            raise ValueError(f"A Checkpoint needs the name {taken[0]!r} itself. Choose another.")
        vars(self).update(objects)
        self._saves = 0
        _unwrapped(self)

    @property
    def save_counter(self) -> Array:
        """The number of the last `save`, which a restore carries over."""
        return from_host(self._saves, np.int64)

    def save(self, file_prefix: FileName) -> str:
        """Write to the file `<file_prefix>-1`, next time to `-2`, and so on. Returns the path."""
        path = self._write(f"{file_name(file_prefix)}-{self._saves + 1}", self._saves + 1)
        self._saves += 1
        return path

    def write(self, file_prefix: FileName) -> str:
        """Write to exactly this path, without counting, and return it."""
        return self._write(file_name(file_prefix), self._saves)

    def _write(self, path: str, saves: int) -> str:
        _check_outside("saved")
        objects = _unwrapped(self)
        save(path, {**objects, _COUNTER: saves} if saves else objects)
        return path

    def restore(self, save_path: FileName) -> "Status":
        """Give every object its saved value, now. The file may hold more than is asked for.

        If it lacks a variable, or has another shape or dtype, ValueError lists every mismatch and
        nothing changes. An optimizer that has no state yet keeps its part for its first step.
        """
        _check_outside("restored")
        path, holders = file_name(save_path), _holders(self)
        optimizers = {at: x for at, x in holders.items() if hasattr(x, "restore_later")}
        variables = {at: x for at, x in holders.items() if at not in optimizers}
        with opened(path) as contents:
            leaves = matching.saved_leaves(contents, holders)
            saved = {at: x for at, x in leaves.items() if x is not None}
            saves = saved.pop((_COUNTER,), self._saves)
            faults = [*matching.mismatches(variables, saved)]
            faults += matching.static_mismatches(_unwrapped(self), contents)
            if type(saves) is not int:
                faults.append(f"{_COUNTER}: expected a Python int")
            states = {at: _state_at(at, saved, contents) for at in optimizers}
            for at, leaf in saved.items():
                if at[:-1] in optimizers and isinstance(leaf, Copies):
                    faults.append(f"{label(at)}: the replicas' copies of this state differ")
            for at, optimizer in optimizers.items():
                try:
                    optimizer.check_restore(states[at])
                except ValueError as error:
                    faults.append(f"{label(at)}: {error}".replace("\n", "\n  "))
            if not faults:
                writes = {at: _writes(x, saved[at], contents) for at, x in variables.items()}
                faults += _conflicts(variables, writes)
            if faults:
                raise ValueError(listing(f"{path} doesn't match, so nothing was restored:", faults))
        for variable, value in itertools.chain(*writes.values()):
            variable.assign(value)
        for at, optimizer in optimizers.items():
            optimizer.restore_later(states[at])
        self._saves = saves
        used = variables | {(*at, name): None for at, state in states.items() for name in state}
        waiting = [at for at, state in states.items() if any(n.startswith("state/") for n in state)]
        return Status(self, holders, list(matching.leftovers(used, saved)), waiting)


class Status:
    """What a restore left open. Each check raises AssertionError, or returns this status."""

    def __init__(
        self, checkpoint: Checkpoint, restored: Leaves, unused: list[str], waiting: list[Place]
    ) -> None:
        self._checkpoint = checkpoint
        self._restored = restored
        self._unused = unused
        self._waiting = waiting  # optimizers that were given slots, which `build` has to check

    def assert_existing_objects_matched(self) -> Self:
        """Check that every object has been restored, which those added since have not."""
        return self._check(self._newcomers())

    def assert_consumed(self) -> Self:
        """Check, besides, that every value in the file has reached a variable."""
        unchecked = [
            f"{label(at)}: its state waits for the optimizer's first step, or for `build(var_list)`"
            for at in self._waiting
            if not self._restored[at].built
        ]
        return self._check([*self._newcomers(), *self._unused, *unchecked])

    def expect_partial(self) -> Self:
        """Say that only a part of the file is wanted. There is no warning for this to silence."""
        return self

    def run_restore_ops(self, session: None = None) -> Self:
        """Do nothing: `restore` has done it all."""
        return self

    def _newcomers(self) -> list[str]:
        return [
            f"{label(at)}: was added after the restore. Restore again"
            for at, holder in _holders(self._checkpoint).items()
            if self._restored.get(at) is not holder
        ]

    def _check(self, faults: list[str]) -> Self:
        if faults:
            raise AssertionError(listing("The restore is incomplete:", faults))
        return self


def _unwrapped(objects: PyTree, root: Place = (), keep_optimizers: bool = False) -> PyTree:
    """Return `objects` with each object that has variables replaced by a tree of them."""

    def unwrap(place: Place, leaf: object) -> PyTree:
        if leaf is None or isinstance(leaf, Variable):
            return leaf
        if isinstance(leaf, Checkpoint):
            return _unwrapped(vars(leaf), place, keep_optimizers)
        if keep_optimizers and hasattr(leaf, "restore_later"):
            return leaf
        if hasattr(leaf, "state_variables"):
            return _unwrapped(leaf.state_variables(), place, keep_optimizers)
        raise ValueError(
            f"A Checkpoint restores in place, which it can't do to the {type(leaf).__name__} at "
            f"{label(place)}. Make Variables with `variables.from_tree`, or use `checkpoint.save` "
            "and `checkpoint.load`."
        )

    return rebuild(objects, unwrap, root)


def _holders(checkpoint: Checkpoint) -> dict[Place, PyTree]:
    """Return what takes saved values: Variables, and optimizers, which may have none yet."""
    found = places(_unwrapped(checkpoint, keep_optimizers=True))
    return {place: holder for place, holder in found if holder is not None}


def _writes(variable: Variable, leaf: object, contents: Contents) -> Writes:
    """Read the value of a variable, or of each of its copies."""
    pairs = [(variable, leaf)]
    if isinstance(leaf, Copies) and leaf.fit(variable):
        pairs = leaf.dealt_to(variable)
    return [(v, matching.widened(contents.read(x), v)) for v, x in pairs]


def _conflicts(variables: Leaves, writes: Mapping[Place, Writes]) -> Iterator[str]:
    """Yield a line for each variable that stands in two places, for which the file differs."""

    def checksums(place: Place) -> list[int]:
        return [checksum(np.asarray(value)) for _, value in writes[place]]

    first_places: dict[int, Place] = {}
    for place, variable in variables.items():
        first = first_places.setdefault(id(variable.innermost), place)
        if first != place and checksums(first) != checksums(place):
            yield f"{label(place)}: is the variable at {label(first)}, but the file has two values"


def _state_at(place: Place, saved: Leaves, contents: Contents) -> Mapping[str, Array]:
    return {
        at[-1]: contents.read(leaf)
        for at, leaf in saved.items()
        if at[:-1] == place and isinstance(at[-1], str) and isinstance(leaf, Tensor)
    }


def _check_outside(done: str) -> None:
    if current().bottom is not EVALUATE:
        raise TracedValueError(
            f"A Checkpoint can't be {done} while tracing, since the program has no part in the "
            "file. Do it outside the transformed function."
        )
    if current_replica() is not None:
        raise RuntimeError(
            f"A Checkpoint is {done} once, not by each replica. Do it outside `run`."
        )
