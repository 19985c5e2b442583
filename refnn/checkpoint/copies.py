"""A distributed variable is saved as one value if that says all, and otherwise as every copy."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any, Generic, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from refnn.core.array import Array
from refnn.distribute.variables import DistributedVariable, SyncOnReadVariable
from refnn.variables import Variable

T = TypeVar("T")


@dataclass(frozen=True)
class Copies(Generic[T]):
    """The copies of every process, in the order of the replicas."""

    aggregation: str  # how a read outside the replicas combines them
    combined: T | None  # the result of that, unless it is "none"
    copies: list[T]

    def fit(self, wanted: object) -> TypeGuard[DistributedVariable]:
        """Say whether `wanted` has a copy for each of these, and reads them in the same way."""
        return (
            isinstance(wanted, DistributedVariable)
            and wanted.distribute_strategy.num_replicas_in_sync == len(self.copies)
            and _aggregation(wanted) == self.aggregation
        )

    def dealt_to(self, variable: DistributedVariable) -> list[tuple[Variable, T]]:
        """Pair this process's copies of a variable that fits with their saved values."""
        own = variable.values
        return list(zip(own, self.copies[variable.distribute_strategy.peers.rank * len(own) :]))


def snapshot(variable: DistributedVariable) -> Array | Copies[NDArray[Any]]:
    """Return what to save of `variable`. Every process must call this."""
    first, *_ = own = [copy.stored() for copy in variable.values]
    if first.traced:
        return first  # to be refused
    peers, why = variable.distribute_strategy.peers, f"saves {variable.name!r}"
    aggregation, copies = _aggregation(variable), [x.numpy() for x in own]
    combined = None if aggregation == "none" else variable.stored().numpy()
    checksums = [checksum(x) for x in (*copies, combined) if x is not None]
    if len(set(itertools.chain(*peers.all_gather(checksums, why)))) == 1:
        return first
    return Copies(aggregation, combined, list(itertools.chain(*peers.all_gather(copies, why))))


def checksum(data: NDArray[Any]) -> int:
    """Return the CRC-32 of an array's type, as in `float32[2,3]`, and then its bytes."""
    spelled = f"{data.dtype.name}[{','.join(map(str, data.shape))}]"
    return zlib.crc32(data.ravel().view(np.uint8).data, zlib.crc32(spelled.encode()))


def _aggregation(variable: DistributedVariable) -> str:
    """A mirrored variable combines writes, and not its copies."""
    return variable.aggregation if isinstance(variable.innermost, SyncOnReadVariable) else "none"
