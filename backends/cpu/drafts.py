"""What the compiler's passes share: a listing that is being written."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from refnn.backends.cpu.kernels import BARE
from refnn.backends.interface import Buffer, Kernel, Listing, Shape, Step


class Draft:
    """Starts with the values of `listing`, and with none of its steps."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.shapes, self.dtypes = list(listing.shapes), list(listing.dtypes)
        self.constants = dict(listing.constants)
        self.steps: list[Step] = []

    def size(self, value: int) -> int:
        return math.prod(self.shapes[value])

    def value(self, shape: Shape, dtype: np.dtype[Any]) -> int:
        self.shapes.append(shape)
        self.dtypes.append(dtype)
        return len(self.shapes) - 1

    def like(self, value: int) -> int:
        return self.value(self.shapes[value], self.dtypes[value])

    def constant(self, array: Buffer) -> int:
        value = self.value(array.shape, array.dtype)
        self.constants[value] = array
        return value

    def add(
        self,
        op: str,
        inputs: Iterable[int],
        outputs: Iterable[int],
        kernel: Kernel | None = None,
        **params: Any,
    ) -> None:
        self.steps.append(Step(op, kernel or BARE[op], params, tuple(inputs), tuple(outputs)))

    def finish(self) -> Listing:
        return self._listing._replace(
            constants=self.constants, steps=self.steps, shapes=self.shapes, dtypes=self.dtypes
        )
