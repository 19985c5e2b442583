"""Where a sliding window stands.

For a fixed offset, the elements that all windows have there form a strided slice of the array.
"""

import itertools
from collections.abc import Iterator

from refnn.backends.interface import Shape

Slices = tuple[slice, ...]


def offsets(
    window: Shape, places: Shape, strides: Shape, dilation: Shape | None = None
) -> Iterator[tuple[Shape, Slices]]:
    """Yield each offset in row-major order, and the slice that holds it for every window."""
    for offset in itertools.product(*map(range, window)):
        starts = [o * d for o, d in zip(offset, dilation or (1,) * len(window))]
        yield offset, tuple(slice(a, a + n * s, s) for a, n, s in zip(starts, places, strides))


def count_places(
    sizes: Shape, window: Shape, strides: Shape, dilation: Shape | None = None
) -> Shape:
    steps = zip(sizes, window, strides, dilation or (1,) * len(window))
    return tuple((size - (w - 1) * d - 1) // stride + 1 for size, w, stride, d in steps)
