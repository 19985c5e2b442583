"""Data parallelism in one process: every replica runs the same function on its share of a batch."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Self

from refnn.distribute.devices import as_devices, on_device
from refnn.distribute.replicas import collective, current_replica, schedule
from refnn.distribute.strategy import Strategy
from refnn.distribute.values import pack
from refnn.distribute.variables import MirroredVariable, SyncOnReadVariable
from refnn.modules.abstract_init import scratch_names
from refnn.tree import Tree
from refnn.variables.variable import Variable


class MirroredStrategy(Strategy):
    """A replica for each of `devices`, with its own copy of each variable made in `scope()`.

    A device is "/cpu:N" or "/gpu:N"; by default there is one, "/cpu:0". Another name, or one given
    twice, raises ValueError, and a device that can't run here RuntimeError.

    >>> from refnn import numpy as jnp
    >>> strategy = MirroredStrategy(["/cpu:0", "/cpu:1"])
    >>> with strategy.scope():
    ...     w = Variable(10.0)
    >>> y = strategy.run(lambda x: (w * x).sum(), (strategy.split(jnp.arange(4)),))
    >>> y
    PerReplica(Array(10., dtype=float32), Array(50., dtype=float32))
    >>> strategy.reduce("mean", y)
    Array(30., dtype=float32)
    """

    def __init__(self, devices: Iterable[str] | None = None) -> None:
        self.devices = as_devices(["/cpu:0"] if devices is None else devices)

    @contextmanager
    def scope(self) -> Iterator[Self]:
        """If every device is a GPU, what the replicas do together is computed on the first."""
        all_gpus = all(device.startswith("/gpu") for device in self.devices)
        first = all_gpus and current_replica() is None
        with super().scope(), on_device(self.devices[0]) if first else nullcontext():
            yield self

    def make_variable(self, **kwargs: object) -> Variable:
        """Replicas that each make a variable get one between them, as the first one asked."""
        return collective(self._make_variable, kwargs)

    def _make_variable(self, requests: list[dict[str, object]]) -> Variable:
        on_read = str(requests[0].get("synchronization")).lower() == "on_read"
        return (SyncOnReadVariable if on_read else MirroredVariable)(self, **requests[0])

    def _call(self, functions: Sequence[Callable[[], Tree]]) -> list[Tree]:
        def replica(i: int) -> Tree:
            # Inside a context all of them must give their modules the same names. Only the one
            # that starts last uses those up.
            names = nullcontext() if i == len(functions) - 1 else scratch_names()
            with on_device(self.devices[i]), names:
                return functions[i]()

        return schedule([functools.partial(replica, i) for i in range(len(functions))], self.peers)

    def _pack(self, trees: Sequence[Tree]) -> Tree:
        return pack(trees)
