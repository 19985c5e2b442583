"""im2col: the windows of a few images at a time, copied into the rows of a matrix, in cache.

All that follows from the shapes is worked out once, which leaves a piece a few NumPy calls.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refnn.backends.cpu.kernels.blocks import BLOCK, MIN_WORK, SHARES, cut
from refnn.backends.dtypes import DType
from refnn.backends.interface import Buffer, Shape
from refnn.backends.reference.windows import Slices

_PATCH_BLOCK = 20 * BLOCK  # a larger one leaves the cache, and a smaller costs more calls
MIN_ROWS = 512  # with fewer, BLAS spends its time on packing the weights
_COPY = 16  # multiplications that take as long as copying an element


class Windows(NamedTuple):
    """Where a convolution by a kernel of this shape reads. Zeros surround the images."""

    kernel: Shape
    groups: int
    origin: Shape  # of the first window
    places: Shape
    strides: Shape
    dilation: Shape

    @property
    def is_depthwise(self) -> bool:
        """Each channel is convolved alone, which leaves BLAS nothing to do."""
        return self.groups > 1 and self.kernel[-2:] == (1, self.groups) and len(self.kernel) > 2


class Reader:
    """Reads the windows of contiguous images of one shape."""

    def __init__(self, shape: Shape, dtype: DType, windows: Windows) -> None:
        (count, *sizes, channels), (*window, _, outputs) = shape, windows.kernel
        _, groups, origin, places, strides, dilation = windows
        axes = zip(places, strides, window, dilation)
        spans = [(p - 1) * s + (w - 1) * d + 1 for p, s, w, d in axes]
        seen = [range(max(o, 0), min(o + n, size)) for o, n, size in zip(origin, spans, sizes)]
        self._frame = None
        if list(map(len, seen)) != spans:  # the images are copied into a frame of zeros
            self._frame = shape = count, *spans, channels
            self._seen = _within(seen, [0] * len(seen))
            self._middle = _within(seen, origin)
        item = dtype.itemsize
        first, *steps = (item * math.prod(shape[i:]) for i in range(1, len(shape)))
        self._offset = 0 if self._frame else sum(map(operator.mul, origin, steps))

        # An axis of a view is a size and a stride.
        across = [(count, first), *zip(places, map(operator.mul, steps, strides))]
        taps = [*zip(window, map(operator.mul, steps, dilation))]
        self._windows = _unzip(*across, *taps, (channels, item)), dtype
        run = channels // groups
        group = groups, run * item
        while taps and taps[-1][1] == run * item:  # it lies just outside the run, so it joins it
            run *= taps.pop()[0]
        size = run * item
        as_one = np.dtype(f"V{size}")  # which is twice as fast to copy
        rows, columns = count * math.prod(places), math.prod(windows.kernel[:-1])
        # A copy is fast only in long runs. With few channels the long run is a row of the image.
        self._by_column = run < min(16, across[-1][0], columns * groups)
        if self._by_column:
            self._patches = _unzip(group, *taps, (run, item), *across), dtype
        else:
            self._patches = _unzip(group, *across, *taps), as_one
        self._matrices = (groups, columns, rows) if self._by_column else (groups, rows, columns)

        # Strips have fewer runs to copy, but BLAS packs the weights anew for each row of the image.
        plain = (groups, dilation, len(taps)) == (1, (1, 1), 1) and window[0] > strides[0]
        self.suits_strips = plain and run < 64 and places[1] >= max(16, outputs)
        if self.suits_strips:
            self._strips = _unzip(across[0], across[2], (spans[0], steps[0])), as_one
            moves = places[1] * spans[0] * size, strides[0] * size, spans[0] * size, item
            self._overlapping = (count, *places, columns), moves

    def _view(self, x: Buffer, axes: tuple[Shape, Shape], dtype: DType) -> Buffer:
        if self._frame:
            images, x = x, np.zeros(self._frame, x.dtype)
            x[self._middle] = images[self._seen]
        return np.ndarray(axes[0], dtype, x, self._offset, axes[1])

    def windows(self, x: Buffer) -> Buffer:
        """View them as [N, *places, *window, C]."""
        return self._view(x, *self._windows)

    def strips(self, x: Buffer) -> Buffer:
        """View them as [N, H, W, taps], in a copy that vertical neighbours share (MEC).

        Each column of windows is one strip, and BLAS takes a row of the image at a time.
        """
        shape, strides = self._overlapping
        return np.ndarray(shape, x.dtype, self._view(x, *self._strips).copy(), 0, strides)

    def patches(self, x: Buffer) -> Buffer:
        """Copy them into [groups, rows, taps], unless they already lie so."""
        copy = np.ascontiguousarray(self._view(x, *self._patches))
        matrices = np.ndarray(self._matrices, x.dtype, copy)
        return matrices.mT if self._by_column else matrices


def _within(ranges: Sequence[range], origin: Sequence[int]) -> Slices:
    """Index these spatial ranges in images that start at `origin`."""
    return slice(None), *(slice(r.start - o, r.start - o + len(r)) for r, o in zip(ranges, origin))


def _unzip(*axes: tuple[int, int]) -> tuple[Shape, Shape]:
    shape, strides = zip(*axes)
    return shape, strides


Piece = tuple[Slices, Reader]  # its places, the first slice of which is its images


@functools.lru_cache(maxsize=512)
def pieces(shape: Shape, dtype: DType, windows: Windows) -> list[Piece]:
    """Cut the places into runs of images or, where one is too much, into bands of an image."""
    *taps, outputs = windows.kernel
    count, image, columns = shape[0], math.prod(windows.places), math.prod(taps) * windows.groups
    if not count * image * columns * outputs:
        return []
    fitting = _PATCH_BLOCK // (shape[-1] if windows.is_depthwise else columns)
    paying = MIN_WORK // (columns * (outputs // windows.groups + _COPY))
    rows = max(MIN_ROWS, min(fitting, max(paying, -(-count * image // SHARES))))

    @functools.cache
    def reader(count: int, windows: Windows) -> Reader:
        return Reader((count, *shape[1:]), dtype, windows)

    if image <= 2 * rows:
        runs = cut(count, max(1, rows // image))
        return [((run,), reader(run.stop - run.start, windows)) for run in runs]
    (top, *origin), (height, *places) = windows.origin, windows.places

    def within(band: slice) -> Reader:
        first = top + band.start * windows.strides[0], *origin
        return reader(1, windows._replace(origin=first, places=(band.stop - band.start, *places)))

    bands = [(band, within(band)) for band in cut(height, max(1, rows * height // image))]
    return [((slice(i, i + 1), band), own) for i in range(count) for band, own in bands]
