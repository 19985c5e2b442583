"""What a pickle that JAX or Haiku wrote names. Each gives refnn's object of the same meaning.

A program's own pickles name the same, so that a checkpoint which it resumes and saves again still
opens in the real JAX.
"""

import copyreg
import functools
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import refnn
from refnn import Array
from refnn import numpy as jnp
from refnn.compat.hook import Table, Wrapped
from refnn.compat.internals import unavailable
from refnn.core.array import from_host
from refnn.core.dtypes import narrow
from refnn.core.typing import Function
from refnn.data_structures import ImmutableDict


def spell_as_jax() -> None:
    copyreg.pickle(Array, _reduce_array)
    copyreg.pickle(ImmutableDict, _reduce_mapping)


def _reduce_array(x: Array) -> tuple[Any, ...]:
    if jnp.issubdtype(x.dtype, refnn.random.prng_key):
        return import_module("jax.random").wrap_key_data, (refnn.random.key_data(x),)
    own = _, (data, dtype, weak) = x.__reduce__()
    if narrow(dtype) != dtype:  # JAX has no such array, and would drop half of its bits
        return own
    reconstruct = import_module("jax._src.array")._reconstruct_array
    return reconstruct, (*data.__reduce__(), {"weak_type": weak})


def _reduce_mapping(mapping: ImmutableDict[Any]) -> tuple[Any, ...]:
    return import_module("haiku._src.data_structures").FlatMapping, mapping.__reduce__()[1]


def renamed(function: Function) -> Function:
    """Wrap a function, so that a facade can give it the name that a pickle is to have."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def reconstruct_array(make: Any, args: Any, state: Any, aval: dict[str, bool]) -> Array:
    data: np.ndarray[Any, Any] = make(*args)
    data.__setstate__(state)
    return from_host(data, weak=bool(aval.get("weak_type")))


class PRNGImpl(NamedTuple):
    key_shape: tuple[int, ...]
    seed: object
    split: object
    random_bits: object
    fold_in: object
    name: str
    tag: str


class PRNGKeyArray(Array):
    """Pickle makes the object before it has read its words, so this turns into an Array then."""

    __slots__ = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        keys = refnn.random.wrap_key_data(state["_base_array"], impl=state["_impl"].name)
        Array.__init__(self, keys.type, keys.home, keys.buffer)
        self.__class__ = Array  # type: ignore[assignment]


_KEYS = {"PRNGImpl": PRNGImpl, "PRNGKeyArray": PRNGKeyArray}
_THREEFRY = unavailable(
    "jax._src.prng", "threefry_fold_in threefry_random_bits threefry_seed threefry_split"
)

MODULES: Table = {
    "jax._src.array": [Wrapped(renamed, f"{__name__}: _reconstruct_array=reconstruct_array")],
    "jax._src.prng": [_KEYS, _THREEFRY],  # where earlier releases kept the next two
    "jax._src.random": [],
    "jax._src.random.prng": [_KEYS],
    "jax._src.random.threefry2x32": [_THREEFRY],
}
HAIKU: Table = {
    "haiku._src": [],
    "haiku._src.data_structures": [
        "refnn.data_structures: FlatMap=ImmutableDict",
        Wrapped(renamed, "refnn.data_structures: FlatMapping=_restore"),
    ],
}
