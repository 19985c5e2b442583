"""A device is a name, such as "/cpu:1" or "/gpu:0", and the backend that computes there."""

import re
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from refnn import backends
from refnn.core.interpreter import EVALUATE, current
from refnn.core.placement import current_backend, use_backend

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


def on_device(device: str) -> AbstractContextManager[object]:
    """Compute on `device` within a `with` block. A CPU device keeps the backend in force."""
    if device.startswith("/cpu"):
        return nullcontext()
    from refnn.backends.cupy import CupyBackend, on_gpu

    number, in_force = int(device.partition(":")[2]), current_backend()
    if isinstance(in_force, CupyBackend) and in_force.device == number:
        return nullcontext()
    try:
        backend = on_gpu(number)
    except backends.BackendUnavailableError as error:
        raise backends.BackendUnavailableError(
            f'The device "{device}" needs the backend "cupy". {error} To run on the CPU, name '
            '"/cpu:N" devices.'
        ) from error
    if current().bottom is EVALUATE:
        return use_backend(backend)
    # A program runs whole on the backend that is in force where it is called.
    if not isinstance(in_force, CupyBackend):
        raise RuntimeError(
            f'This function is being traced for {in_force}, so can\'t compute on "{device}". Call '
            "it inside `with strategy.scope():`, or set REFNN_BACKEND=cupy."
        )
    warnings.warn(
        f'A compiled program runs on one GPU, so the replica of "{device}" shares it. To use '
        "several, call `strategy.run` outside `jit`, or give each its own process.",
        RuntimeWarning,
        stacklevel=1,
    )
    return nullcontext()
