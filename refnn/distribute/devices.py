"""A device is a name, such as "/cpu:1" or "/gpu:0", and the backend that computes there."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from refnn import backends
from refnn.core.placement import use_backend

_NAME = re.compile(r"/?(?:device:)?(cpu|gpu):([0-9]+)", re.IGNORECASE)


def as_devices(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names in their short form, having checked that each device can run."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f'The devices are a list, such as ["/cpu:0", "/cpu:1"], not {names!r}.')
    devices = tuple(map(_short_name, names))
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(f"Name at least one device, and each only once, not {list(devices)}.")
    for device in devices:
        on_device(device)
    return devices


def _short_name(name: str) -> str:
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise ValueError(f'{name!r} names no device. Write "/cpu:N" or "/gpu:N", as in "/cpu:0".')
    return f"/{match[1].lower()}:{int(match[2])}"


def on_device(device: str) -> AbstractContextManager[Any]:
    """Compute on `device` within a `with` block. A CPU device keeps the backend in force."""
    if device.startswith("/cpu"):
        return nullcontext()
    if "cupy" not in backends.names():
        raise backends.BackendUnavailableError(
            f'The device "{device}" needs the backend "cupy", and the only backends here are '
            f'{", ".join(backends.names())}. To run on the CPU, name "/cpu:N" devices.'
        )
    return use_backend("cupy")
