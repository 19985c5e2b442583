"""Params, state and an optimizer's state are all trees, so one pair of functions keeps them all."""

import numpy as np

from refnn.checkpoint.files import FileName, file_name, opened, write
from refnn.checkpoint.layout import encode
from refnn.checkpoint.matching import leftovers, listing, mismatches, widened
from refnn.checkpoint.nodes import Place, places, rebuild
from refnn.distribute.peers import ALONE
from refnn.distribute.variables import DistributedVariable
from refnn.tree import Tree


def save(path: FileName, tree: Tree) -> None:
    """Write `tree` to the file `path`, which is replaced whole or not at all.

    A leaf is an Array, a NumPy array, a Variable (saved as its latent value), None, a bool, an int,
    a float or a str, and a dict's keys are str or int. Anything else, and a traced value, raises
    TypeError before the disk is touched. A write that fails raises OSError.

    If the tree has variables of an MPIStrategy, every rank calls this, and rank 0 writes.
    """
    path, contents = file_name(path), encode(tree)
    shared = (x for _, x in places(tree) if isinstance(x, DistributedVariable))
    peers = next((x.distribute_strategy.peers for x in shared), ALONE)
    peers.once(lambda: write(path, *contents), "saves a checkpoint")


def load(path: FileName, like: Tree = None) -> Tree:
    """Read the tree that `save` wrote. Nothing that the file names is imported or run.

    Arrays come back as Arrays, with the dtype and weakness that they had. Without `like` the
    containers are dicts, lists and tuples. With it they are `like`'s, whose leaves (arrays,
    Variables, ShapeDtypeStructs or Python values) must have the file's places, shapes and dtypes.
    A 16-bit float widens where `like` has float32. `like` isn't changed, and where it has a NumPy
    array the result has one too.

    ValueError lists every mismatch, or says what the file is if it isn't a readable checkpoint.
    """
    path = file_name(path)
    with opened(path) as contents:
        if like is None:
            return rebuild(contents.tree, lambda _, leaf: contents.read(leaf))
        wanted, saved = dict(places(like)), dict(places(contents.tree))
        if faults := [*mismatches(wanted, saved), *leftovers(wanted, saved)]:
            raise ValueError(listing(f"{path} doesn't match `like`:", faults))

        def read(place: Place, example: object) -> object:
            value = widened(contents.read(saved[place]), example)
            if isinstance(example, np.ndarray | np.generic):
                data = np.array(value)
                return data if isinstance(example, np.ndarray) else data[()]
            return value

        return rebuild(like, read)
