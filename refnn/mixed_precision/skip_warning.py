"""Training has stalled when step after step is skipped and the loss scale can fall no further.

A compiled step runs no Python of its own, so the warning comes from a kernel. Its operation returns
the count of skips unchanged, and since the next step needs that count, `jit` never drops it.
"""

import itertools
import warnings

import numpy as np

from refnn.backends.interface import Backend, Buffer, Kernel
from refnn.core.operation import Operation

PATIENCE = 100  # skips in a row at the minimum scale

# To look at a buffer on a device is to wait for the device, so that happens once in so many steps.
# The number is prime, so that several scales which take turns are all looked at.
DEVICE_INTERVAL = 97
_device_steps = itertools.count()


class _WarnIfStalled(Operation):
    def kernel(self, backend: Backend) -> Kernel:
        def look(skips: Buffer) -> Buffer:
            interval = 1 if isinstance(skips, np.ndarray | np.generic) else DEVICE_INTERVAL
            if interval == 1 or next(_device_steps) % interval == 0:
                counts = backend.to_host(skips)
                if np.any((counts >= PATIENCE) & (counts < PATIENCE + interval)):
                    _warn()
            return skips

        return look


def _warn() -> None:
    warnings.warn(
        f"{PATIENCE} steps in a row were skipped with the loss scale at its minimum, so the model "
        "is not learning. If the gradients are finite in float32, lower the minimum (it may be "
        "under 1) or use bfloat16. Otherwise look for a NaN in the data or the weights.",
        RuntimeWarning,
        stacklevel=1,  # the frames above are a compiled program's, not the user's
    )


warn_if_stalled: Operation = _WarnIfStalled(
    "warn_if_stalled", lambda skips: skips, batch=lambda _, skips: warn_if_stalled(skips)
)
