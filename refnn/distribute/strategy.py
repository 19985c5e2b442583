"""A strategy says how many replicas there are, and what kind of variable is made for them.

The default one has a single replica, which is just the caller. So code that is written for
replicas, such as an optimizer, needs no second version for a program that has none.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self, cast

from refnn import numpy as jnp
from refnn import tree
from refnn.core.dtypes import accumulator
from refnn.core.errors import ShapeError
from refnn.core.typing import Function
from refnn.distribute.peers import ALONE
from refnn.distribute.replicas import current_replica
from refnn.distribute.values import combine, is_per_replica, unpack
from refnn.numpy.promotion import float_dtype
from refnn.tree import Tree
from refnn.variables.creation import STRATEGY
from refnn.variables.static import Static
from refnn.variables.variable import Variable


class ValueContext(NamedTuple):
    """Which replica a value is being made for."""

    replica_id_in_sync_group: int
    num_replicas_in_sync: int


class Strategy:
    """One replica, with plain variables and values. Subclasses override the last three methods."""

    devices = Static[tuple[str, ...]]()  # of this process
    peers = ALONE

    def __init__(self) -> None:
        self.devices = ("/cpu:0",)

    @property
    def num_replicas_in_sync(self) -> int:
        return len(self.devices) * self.peers.size

    @contextmanager
    def scope(self) -> Iterator[Self]:
        """Within a `with` block, make variables for this strategy. RuntimeError in another's."""
        if has_strategy() and get_strategy() is not self:
            raise RuntimeError(
                f"{get_strategy()} is in force, so {self} can't be. Leave its scope first."
            )
        with STRATEGY.set(self):
            yield self

    def run(
        self,
        fn: Function,
        args: Sequence[Tree] = (),
        kwargs: Mapping[str, Tree] | None = None,
    ) -> Tree:
        """Call `fn(*args, **kwargs)` in each replica, with its part of any per-replica value.

        The result has the structure of `fn`'s, with a per-replica value at each leaf. An exception
        in one replica stops the others and is raised here.
        """
        _check_outside_replicas("run")
        if not isinstance(args, tuple | list):
            raise ValueError(f"args is a tuple, as in `args=(x,)`, not {type(args).__name__}.")
        count = len(self.devices)
        by_position = [unpack(arg, count) for arg in args]
        by_name = {name: unpack(arg, count) for name, arg in (kwargs or {}).items()}

        def call(i: int) -> Tree:
            return fn(*[x[i] for x in by_position], **{k: x[i] for k, x in by_name.items()})

        with self.scope(), self.peers.running():
            return self._pack(self._call([functools.partial(call, i) for i in range(count)]))

    def local_results(self, value: Tree) -> tuple[Tree, ...]:
        """Return a tuple with each local replica's part of `value`: of a variable, its copy."""
        return tuple(
            tree.map(functools.partial(_local_copy, i), part)
            for i, part in enumerate(unpack(value, len(self.devices)))
        )

    experimental_local_results = local_results

    def reduce(self, reduce_op: str, value: Tree, axis: int | None = None) -> Tree:
        """Return the "sum" or the "mean" over the replicas of each leaf of `value`.

        With an `axis` it reduces along that too, as if the replicas' arrays were joined there, so
        their lengths may differ. Without one, shapes that differ raise ValueError. So does the sum
        of a value that isn't per replica, which may be meant to count once or once for each.
        """
        _check_outside_replicas("reduce")
        op = str(reduce_op).lower()
        if op not in ("sum", "mean"):
            raise ValueError(f'A reduction is "sum" or "mean", not {reduce_op!r}.')
        if op == "sum" and self.num_replicas_in_sync > 1 and not is_per_replica(value):
            raise ValueError(
                "Only per-replica values have a sum over replicas. Pass what `run` returned."
            )
        parts = self.local_results(value)
        if axis is None:
            return self.peers.combine(op, tree.map(lambda *xs: combine(op, xs), *parts), "reduces")
        rows = tree.map(lambda *xs: jnp.concatenate(xs, axis), *parts)
        if op == "sum":
            return self.peers.combine(op, tree.map(lambda x: x.sum(axis), rows), "reduces")
        # The processes may have different numbers of rows, so a mean of their means won't do.
        sums = tree.map(lambda x: x.sum(axis, accumulator(float_dtype(x.dtype))), rows)
        counts = tree.map(lambda x: jnp.asarray(x.shape[axis]), rows)
        totals = self.peers.combine("sum", (sums, counts), "reduces")
        return tree.map(lambda x, total, n: (total / n).astype(float_dtype(x.dtype)), rows, *totals)

    def experimental_distribute_values_from_function(
        self, value_fn: Callable[[ValueContext], Tree]
    ) -> Tree:
        """Return the per-replica value that `value_fn(context)` gives for each replica."""
        local = len(self.devices)
        ids = range(self.peers.rank * local, (self.peers.rank + 1) * local)
        return self._pack([value_fn(ValueContext(i, self.num_replicas_in_sync)) for i in ids])

    def split(self, batch: Tree) -> Tree:
        """Deal out a tree of arrays along their first axis, in order and as evenly as it goes.

        Earlier replicas get any extra rows. Arrays of different lengths raise ValueError.
        """
        batch = tree.map(jnp.asarray, batch)
        shapes = [x.shape for x in tree.leaves(batch)]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ShapeError(
                f"A batch is a tree of arrays with one length, but these have the shapes {shapes}. "
                "Pass whatever all the replicas share straight to `run`."
            )
        size, extra = divmod(shapes[0][0], self.num_replicas_in_sync)

        def share(context: ValueContext) -> Tree:
            i = context.replica_id_in_sync_group
            start = i * size + min(i, extra)
            return tree.map(lambda x: x[start : start + size + (i < extra)], batch)

        return self.experimental_distribute_values_from_function(share)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.devices)})"

    def make_variable(self, **kwargs: object) -> Variable:
        """Make this strategy's kind of variable from Variable's arguments, past any creators."""
        variable: Variable = type.__call__(Variable, **kwargs)
        return variable

    def _call(self, functions: Sequence[Callable[[], Tree]]) -> list[Tree]:
        """Run each replica's function."""
        return [function() for function in functions]

    def _pack(self, trees: Sequence[Tree]) -> Tree:
        """Make one value of a tree for each replica."""
        return trees[0]


DEFAULT = Strategy()


def get_strategy() -> Strategy:
    """Return the strategy whose `scope` or `run` is in force, or else the default one.

    >>> get_strategy().num_replicas_in_sync, get_strategy().run(max, (1, 2))
    (1, 2)
    """
    return cast(Strategy | None, STRATEGY.get()) or DEFAULT


def has_strategy() -> bool:
    """Say whether a strategy other than the default one is in force."""
    return get_strategy() is not DEFAULT


def _local_copy(index: int, leaf: object) -> object:
    copies = getattr(leaf, "values", None) if isinstance(leaf, Variable) else None
    return leaf if copies is None else copies[index]


def _check_outside_replicas(method: str) -> None:
    if current_replica() is not None:
        raise RuntimeError(
            f"`strategy.{method}` acts on all the replicas, so one of them can't call it. Return "
            "from the function that `run` called first."
        )
