"""Meshes and shardings say where JAX would keep each part of an array. They change no value."""

import dataclasses
import enum
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np

from refnn.compat.jax import devices as hardware
from refnn.compat.jax.devices import Device
from refnn.core.dtypes import Shape

AxisType = enum.Enum("AxisType", ["Auto", "Explicit", "Manual"])


class AbstractMesh:
    """Named axes with sizes."""

    def __init__(
        self, axis_sizes: Sequence[int], axis_names: Sequence[Hashable], axis_types: object = None
    ) -> None:
        self.axis_sizes = tuple(axis_sizes)
        self.axis_names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        if len(self.axis_sizes) != len(self.axis_names):
            raise ValueError(f"A mesh of shape {self.axis_sizes} can't have the axes {axis_names}.")
        each = axis_types if isinstance(axis_types, tuple | list) else None
        self.axis_types = tuple(each or [axis_types or AxisType.Auto] * len(self.axis_sizes))
        self.shape = dict(zip(self.axis_names, self.axis_sizes))
        self.empty = not self.shape
        self.size = 0 if self.empty else math.prod(self.axis_sizes)
        self.are_all_axes_auto = set(self.axis_types) == {AxisType.Auto}
        self.are_all_axes_explicit = set(self.axis_types) == {AxisType.Explicit}

    @property
    def abstract_mesh(self) -> "AbstractMesh":
        return AbstractMesh(self.axis_sizes, self.axis_names, self.axis_types)

    def _key(self) -> Hashable:
        return self.axis_sizes, self.axis_names, self.axis_types

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AbstractMesh) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape})"


class Mesh(AbstractMesh):
    """An array of devices with named axes."""

    def __init__(
        self, devices: Any, axis_names: Sequence[Hashable], axis_types: object = None
    ) -> None:
        self.devices = np.array(devices, object)
        self.local_devices = list(self.devices.flat)
        super().__init__(self.devices.shape, axis_names, axis_types)

    def _key(self) -> Hashable:
        return super()._key(), tuple(self.local_devices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


NO_MESH = AbstractMesh((), ())


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class PartitionSpec:
    """For each axis of an array, the axes of a mesh that it is split over, or None."""

    _parts: tuple[Hashable, ...]
    UNCONSTRAINED = None

    def __init__(self, *partitions: Hashable) -> None:
        each = [_as_names(part) for part in partitions]  # so that equal ones are spelled alike
        vars(self).update(_parts=tuple(x[0] if len(x) == 1 else x or None for x in each))

    def __getitem__(self, index: Any) -> Any:
        return self._parts[index]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._parts))})"


def _as_names(part: Hashable) -> tuple[Hashable, ...]:
    return () if part is None else tuple(part) if isinstance(part, tuple | list) else (part,)


class Sharding:
    """The base of the shardings."""

    is_fully_addressable = True
    is_fully_replicated = True

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, tuple[slice, ...]]:
        """Say which part of an array of this shape each device holds."""
        raise NotImplementedError

    def shard_shape(self, global_shape: Shape) -> Shape:
        """The shape of one device's part."""
        return tuple(global_shape)

    @property
    def device_set(self) -> set[Device]:
        raise NotImplementedError

    @property
    def addressable_devices(self) -> set[Device]:
        return self.device_set

    @property
    def num_devices(self) -> int:
        return len(self.device_set)

    def is_equivalent_to(self, other: "Sharding", ndim: int) -> bool:
        shape = (self.num_devices * other.num_devices,) * ndim
        return self.devices_indices_map(shape) == other.devices_indices_map(shape)


@dataclasses.dataclass(frozen=True)
class SingleDeviceSharding(Sharding):
    """All of the array on one device."""

    device: Device
    memory_kind: str | None = None

    @property
    def device_set(self) -> set[Device]:
        return {self.device}

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, tuple[slice, ...]]:
        return {self.device: (slice(None),) * len(global_shape)}


@dataclasses.dataclass(frozen=True)
class NamedSharding(Sharding):
    """An array split over the axes of a mesh."""

    mesh: Any
    spec: PartitionSpec
    memory_kind: str | None = None

    def __post_init__(self) -> None:
        named = {name for names in self._axes(len(self.spec)) for name in names}
        if unknown := named - set(self.mesh.axis_names):
            raise ValueError(f"{self.spec} names {unknown}, which {self.mesh} doesn't have.")

    update = dataclasses.replace

    def _axes(self, rank: int) -> list[tuple[Hashable, ...]]:
        return [*map(_as_names, self.spec), *[()] * (rank - len(self.spec))]

    def _counts(self, rank: int) -> list[int]:
        return [math.prod(self.mesh.shape[name] for name in names) for names in self._axes(rank)]

    @property
    def is_fully_replicated(self) -> bool:  # type: ignore[override]
        return math.prod(self._counts(0)) == 1

    @property
    def device_set(self) -> set[Device]:
        return set(self.mesh.local_devices)

    def shard_shape(self, global_shape: Shape) -> Shape:
        counts = self._counts(len(global_shape))
        if len(counts) > len(global_shape) or any(s % n for s, n in zip(global_shape, counts)):
            raise ValueError(f"The shape {global_shape} can't be split evenly into {counts} parts.")
        return tuple(size // count for size, count in zip(global_shape, counts))

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, tuple[slice, ...]]:
        def part(place: dict[Hashable, int], names: tuple[Hashable, ...], size: int) -> slice:
            number = 0
            for name in names:
                number = number * self.mesh.shape[name] + place[name]
            return slice(number * size, (number + 1) * size) if names else slice(None)

        pairs = list(zip(self._axes(len(global_shape)), self.shard_shape(global_shape)))
        return {
            device: tuple(part(dict(zip(self.mesh.axis_names, place)), *pair) for pair in pairs)
            for place, device in np.ndenumerate(self.mesh.devices)
        }


def create_device_mesh(
    mesh_shape: Sequence[int], devices: Sequence[Device] | None = None, **hints: object
) -> Any:
    """Arrange the devices in this shape."""
    found = hardware.devices() if devices is None else list(devices)
    if math.prod(mesh_shape) != len(found):
        raise ValueError(
            f"A mesh of shape {tuple(mesh_shape)} needs {math.prod(mesh_shape)} devices, and there "
            f"are {len(found)}. Ask for them with `refnn run --devices`."
        )
    return np.array(found, object).reshape(mesh_shape)


def make_mesh(
    axis_shapes: Sequence[int],
    axis_names: Sequence[Hashable],
    axis_types: object = None,
    *,
    devices: Sequence[Device] | None = None,
) -> Mesh:
    """Make a mesh of the first devices."""
    first = list(hardware.devices() if devices is None else devices)[: math.prod(axis_shapes)]
    return Mesh(create_device_mesh(axis_shapes, first), axis_names, axis_types or AxisType.Explicit)


def set_mesh(mesh: AbstractMesh | None) -> AbstractContextManager[object]:
    """Accept a mesh. No array's type is ever sharded, so nothing reads it."""
    return nullcontext()


def get_abstract_mesh() -> AbstractMesh:
    """Return the empty mesh, which every array's type has."""
    return NO_MESH
