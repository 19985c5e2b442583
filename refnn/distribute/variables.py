"""A distributed variable has a cell for each replica, and a replica reads its own.

The copies have to agree at some point. A mirrored variable sees to that when it is written, and a
sync-on-read variable when it is read from outside the replicas.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.cell import Cell
from refnn.core.dtypes import is_float
from refnn.core.interpreter import EVALUATE, interpreter
from refnn.distribute.replicas import collective, current_replica
from refnn.distribute.strategy import Strategy, get_strategy
from refnn.distribute.values import combine
from refnn.variables.operands import Change
from refnn.variables.tensorflow import Scatter
from refnn.variables.variable import AGGREGATIONS, Variable, VariableType, update_cells


class _AlsoUnderViews(VariableType):
    def __instancecheck__(cls, instance: object) -> bool:
        """A view of a distributed variable is one too."""
        inner = instance.innermost if isinstance(instance, Variable) else instance
        return issubclass(type(inner), cls)


class DistributedVariable(Variable, metaclass=_AlsoUnderViews):
    """What `Variable(...)` makes in a strategy's scope: one copy for each device."""

    def __init__(self, strategy: Strategy, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.distribute_strategy = strategy
        self.device = strategy.devices[0]
        with interpreter.set(EVALUATE):  # a variable has its value at once, even while tracing
            self.initial_value = self._agreed("only_first_replica", self.initial_value, "makes")
        self.allocate(*[self.initial_value] * len(strategy.devices))

    @property
    def values(self) -> tuple[Variable, ...]:
        """The copies, as plain variables. A write to one of them leaves the others behind."""
        copies = tuple(object.__new__(Variable) for _ in self.cells)
        for copy, cell, device in zip(copies, self.cells, self.distribute_strategy.devices):
            vars(copy).update(vars(self.innermost), _cells=(cell,), device=device)
            del vars(copy)["distribute_strategy"]
            copy._original = None
        return copies

    def _own_cell(self) -> Cell | None:
        """Return the cell of the replica that is running, if one is."""
        replica = current_replica()
        if replica is None:
            return None
        if get_strategy().devices != self.distribute_strategy.devices:
            raise ValueError(
                f"The variable {self.name!r} belongs to {self.distribute_strategy}, so a replica "
                f"of {get_strategy()} has no copy of it. Make it in that strategy's scope."
            )
        return self.cells[replica.index]

    def _aggregated(self, values: Sequence[Array]) -> Array:
        self._check_aggregation()
        op = self.aggregation
        local = values[0] if op == "only_first_replica" else combine(op, values)
        return self._agreed(op, local, "aggregates").astype(self.true_dtype)

    def _agreed(self, op: str, value: Array, verb: str) -> Array:
        """Combine this process's value with those of its peers."""
        agreed: Array = self.distribute_strategy.peers.combine(op, value, f"{verb} {self.name!r}")
        return agreed

    def _check_aggregation(self) -> None:
        if self.aggregation not in AGGREGATIONS[1:]:
            raise ValueError(
                f"The variable {self.name!r} doesn't say how its replicas' values combine. Make it "
                'with aggregation="sum", "mean" or "only_first_replica".'
            )
        if self.aggregation == "mean" and not is_float(self.true_dtype):
            raise ValueError(
                f"The variable {self.name!r} stores {self.true_dtype}, which can't hold a mean. "
                'Make it a float, or use aggregation="only_first_replica".'
            )

    def __repr__(self) -> str:
        copies = ", ".join(f"{i}: {copy!r}" for i, copy in enumerate(self.values))
        return f"{type(self).__name__}:{{{copies}}}"


class _Write(NamedTuple):
    variable: Variable
    change: Change
    operands: Sequence[Array]


class MirroredVariable(DistributedVariable):
    """A variable whose copies are kept equal.

    A write outside the replicas goes to every copy. Inside them all must write, and their values
    are combined by `aggregation` first. If that is "none", each just writes its own copy.
    """

    def stored(self) -> Array:
        value: Array = (self._own_cell() or self.cells[0]).get()
        return value

    def update(self, change: Change, *operands: Array) -> None:
        cell = self._own_cell()
        if cell is None:
            super().update(change, *operands)
        elif self.aggregation == "none":
            update_cells([cell], change, *operands)
        else:
            self._check_aggregation()
            collective(self._write_together, _Write(self.innermost, change, operands))

    def _write_together(self, writes: list[_Write]) -> None:
        first = writes[0]
        if any(w.variable is not first.variable or _kind(w) != _kind(first) for w in writes):
            names = [w.variable.name for w in writes]
            raise RuntimeError(
                f"The replicas make different writes at once, to {names}. Each must make the same "
                "writes to mirrored variables, in the same order."
            )
        if not isinstance(first.change, Scatter):
            self.update(first.change, *map(self._aggregated, zip(*[w.operands for w in writes])))
        elif self.aggregation == "only_first_replica":  # its indices count, as well as its rows
            self.update(lambda old: self._aggregated([first.change(old, *first.operands)]))
        elif first.change.how in ("add", "subtract"):  # each replica has rows of its own
            zeros = jnp.zeros(self.shape, self.true_dtype)
            self.update(jnp.add, self._aggregated([w.change(zeros, *w.operands) for w in writes]))
        else:
            raise NotImplementedError(
                f"Only scatters that add or subtract have a {self.aggregation} over replicas. Make "
                f'{self.name!r} with aggregation="only_first_replica", or write outside `run`.'
            )


def _kind(write: _Write) -> object:
    return write.change.how if isinstance(write.change, Scatter) else write.change


class SyncOnReadVariable(DistributedVariable):
    """A variable whose copies go their own ways, like a running total. It is never trainable.

    A replica reads and writes its own copy. A read outside combines them by `aggregation`.
    """

    def __init__(self, strategy: Strategy, **kwargs: object) -> None:
        super().__init__(strategy, **{**kwargs, "trainable": False})

    def stored(self) -> Array:
        cell = self._own_cell()
        return cell.get() if cell else self._aggregated([cell.get() for cell in self.cells])

    def update(self, change: Change, *operands: Array) -> None:
        if cell := self._own_cell():
            update_cells([cell], change, *operands)
        elif self.aggregation == "sum":  # equal shares would round; this reads back exactly
            total = self.stored()
            update_cells(self.cells[:1], lambda _, *xs: change(total, *xs), *operands)
            others = self.cells[1:] if self.distribute_strategy.peers.rank == 0 else self.cells
            update_cells(others, jnp.zeros_like)
        else:
            super().update(change, *operands)
