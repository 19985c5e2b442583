"""Replicas: copies of one computation that take a share of the batch each, and stay in step.

values     what differs from replica to replica, and how it adds up
replicas   threads that take turns, and `meet`, the one place where they deal with one another
strategy   the interface, and the default strategy of one replica
variables  variables with a copy for each replica
devices    where a replica computes
mirrored   the strategy that puts these together
"""

from refnn.distribute.mirrored import MirroredStrategy
from refnn.distribute.strategy import get_strategy, has_strategy
from refnn.distribute.variables import DistributedVariable, MirroredVariable

__all__ = [
    "DistributedVariable",
    "MirroredStrategy",
    "MirroredVariable",
    "get_strategy",
    "has_strategy",
]
