"""What JAX's arrays have beyond refnn's: a type to ask for, and a place on the devices.

`device_put` labels the array that it returns. Any other says that it is on the default device.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, NoReturn, SupportsIndex

import numpy as np

import refnn
from refnn import Array, tree
from refnn import numpy as jnp
from refnn.compat.hook import lacks
from refnn.compat.jax import settings
from refnn.compat.jax.devices import Device, devices
from refnn.compat.jax.sharding import (
    NO_MESH,
    Mesh,
    NamedSharding,
    PartitionSpec,
    Sharding,
    SingleDeviceSharding,
)
from refnn.core.array import as_array
from refnn.core.identities import alias
from refnn.core.interpreter import current
from refnn.core.typing import ArrayLike, DTypeLike, Function, PyTree

_labels: dict[int, Sharding] = {}  # by the array's id, for as long as it lives
_LACKING = """argpartition byteswap choose clone compress delete device_buffer device_buffers flat
format global_shards on_device_size_in_bytes platform traceback unsafe_buffer_pointer"""


class _Traced(type):
    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Array) and (x.traced or current().differentiates(x))


class Tracer(metaclass=_Traced):
    """For `isinstance`: an array that is being traced or differentiated."""


class _Struct(type):
    def __call__(
        cls,
        shape: Iterable[SupportsIndex],
        dtype: DTypeLike,
        *,
        sharding: object = None,
        weak_type: bool = False,
    ) -> refnn.ShapeDtypeStruct:
        struct = refnn.ShapeDtypeStruct(shape, dtype, weak_type=weak_type)
        vars(struct)["sharding"] = sharding
        return struct

    def __instancecheck__(cls, x: object) -> bool:
        return type(x) is refnn.ShapeDtypeStruct


class ShapeDtypeStruct(metaclass=_Struct):
    """`refnn.ShapeDtypeStruct`, which takes a `sharding` too."""

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Turn one that JAX has pickled into refnn's."""
        shape, dtype, weak = (state[1].get(name) for name in ("shape", "dtype", "weak_type"))
        vars(self).update(vars(refnn.ShapeDtypeStruct(shape, dtype, weak_type=bool(weak))))  # type: ignore[arg-type]
        self.__class__ = refnn.ShapeDtypeStruct  # type: ignore[assignment]


class ShapedArray(refnn.ShapeDtypeStruct):
    """The type of an array, as `typeof` gives it."""

    def __init__(
        self,
        shape: Iterable[SupportsIndex],
        dtype: DTypeLike,
        weak_type: bool = False,
        *,
        sharding: object = None,
    ) -> None:
        super().__init__(shape, dtype, weak_type=weak_type)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(NO_MESH, PartitionSpec(*[None] * self.ndim))

    def to_tangent_aval(self) -> "ShapedArray":
        return self

    at_least_vspace = to_tangent_aval

    def __str__(self) -> str:
        return f"{'~' * self.weak_type}{self.dtype}[{','.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"ShapedArray({str(self).lstrip('~')}{', weak_type=True' * self.weak_type})"


def typeof(x: ArrayLike | refnn.ShapeDtypeStruct, /) -> ShapedArray:
    """Return the shape and dtype that `x` has as an array."""
    like = x if isinstance(x, refnn.ShapeDtypeStruct) else as_array(x)
    return ShapedArray(like.shape, jnp.result_type(like.dtype), like.weak_type)


def valid_jaxtype(x: object) -> bool:
    """Say whether `x` can be an array's leaf in a transformed function's arguments."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biufV" and not x.dtype.names
    return isinstance(x, Array | int | float | refnn.ShapeDtypeStruct)


def device_put(
    x: PyTree, device: PyTree = None, *, src: object = None, donate: object = False, **hints: object
) -> PyTree:
    """Return the leaves of `x` as Arrays, which say that they are on this device or sharding."""
    leaves, structure = tree.flatten(x)
    places = tree.flatten_axes("device_put's device", structure, device)
    return structure.unflatten(map(_placed, map(as_array, leaves), places))


def _placed(x: Array, place: Any) -> Array:
    if place is None or isinstance(place, PartitionSpec):
        return x
    if not isinstance(place, Device | Sharding):
        raise ValueError(f"device_put takes a device or a sharding, not {place!r}.")
    sharding = SingleDeviceSharding(place) if isinstance(place, Device) else place
    sharding.shard_shape(x.shape)  # or it doesn't fit
    x = alias(x)
    _labels[id(x)] = sharding
    weakref.finalize(x, _labels.pop, id(x))
    return x


def placing(function: Function) -> Function:
    """Let one of refnn's functions take JAX's `out_sharding` and `device`."""

    @functools.wraps(function)
    def placed(
        *args: object, out_sharding: object = None, device: object = None, **kwargs: object
    ) -> object:
        result = function(*args, **kwargs)
        return device_put(result, device) if device else result

    return placed


def one_row_each(values: PyTree, devices: Sequence[Device]) -> PyTree:
    """Label arrays whose first axis has a row for each of these devices."""
    return device_put(values, NamedSharding(Mesh(devices, "rows"), PartitionSpec("rows")))


def device_put_sharded(shards: Sequence[PyTree], devices: Sequence[Device]) -> PyTree:
    """Stack a tree for each device, as `pmap` takes them."""
    if len(shards) != len(devices):
        raise ValueError(f"There are {len(shards)} shards for {len(devices)} devices.")
    return one_row_each(tree.map(lambda *rows: jnp.stack(rows), *shards), devices)


def device_put_replicated(x: PyTree, devices: Sequence[Device]) -> PyTree:
    """Stack a copy for each device, as `pmap` takes them."""
    return device_put_sharded([x] * len(devices), devices)


def with_sharding_constraint(x: PyTree, shardings: PyTree) -> PyTree:
    """Return `x`, as `device_put` does."""
    return device_put(x, shardings)


def block_until_ready(x: PyTree) -> PyTree:
    """Wait for every array in a tree, and return the tree."""
    for leaf in tree.leaves(x):
        if isinstance(leaf, Array) and not leaf.traced:
            leaf.block_until_ready()
    return x


@dataclasses.dataclass(frozen=True)
class Shard:
    """The part of an array that one device holds."""

    device: Device
    index: tuple[slice, ...]
    data: Array


def _sharding(x: Array) -> Sharding:
    chosen = settings.default_device.value
    default = chosen if isinstance(chosen, Device) else devices(chosen)[0]
    return _labels.get(id(x)) or SingleDeviceSharding(default)


def _shards(x: Array) -> list[Shard]:
    parts = _sharding(x).devices_indices_map(x.shape).items()
    return [Shard(device, index, _placed(x[index], device)) for device, index in parts]


def _refuse(name: str, x: Array) -> NoReturn:
    raise AttributeError(lacks(f"jax.Array.{name}"))


def namespace_info() -> object:
    """The array API's description of `refnn.numpy`, with JAX's devices for its backends."""
    info = getattr(jnp, "__array_namespace_info__")()  # noqa: B009  # mypy exports no such name
    vars(info).update(default_device=lambda: None, devices=lambda: (None, *devices()))
    return info


def extend_arrays() -> None:
    """Give `Array` those attributes of JAX's that it lacks, most of which are about devices."""
    attributes = {
        "aval": property(typeof),
        "sharding": property(_sharding),
        "device": property(lambda x: getattr(_sharding(x), "device", _sharding(x))),
        "devices": lambda x: _sharding(x).device_set,
        "to_device": lambda x, device, stream=None: _placed(x, device),
        "committed": property(lambda x: id(x) in _labels),
        "addressable_shards": property(_shards),
        "addressable_data": lambda x, index: _shards(x)[index].data,
        "is_fully_addressable": True,
        "is_fully_replicated": property(lambda x: _sharding(x).is_fully_replicated),
        "tobytes": lambda x, order="C": x.numpy().tobytes(order),
        "is_deleted": lambda x: False,
        "is_ready": lambda x: True,
        "copy_to_host_async": lambda x: None,
        "__contains__": lambda x, value: bool((x == value).any()),
        "__array_namespace__": lambda x, api_version=None: import_module("jax.numpy"),
    }
    for name in _LACKING.split():  # a `__getattr__` would slow every other attribute down
        if not hasattr(Array, name):
            attributes[name] = property(functools.partial(_refuse, name))
    for name, value in attributes.items():
        setattr(Array, name, value)
    # Parameterized tests are named after these.
    type(jnp.float32).__repr__ = lambda t: f"<class 'jax.numpy.{t.__name__}'>"  # type: ignore[method-assign]
    refnn.ShapeDtypeStruct.sharding = None  # type: ignore[attr-defined]
    refnn.ShapeDtypeStruct.update = dataclasses.replace  # type: ignore[attr-defined]
