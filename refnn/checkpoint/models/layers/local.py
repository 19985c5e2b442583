"""A locally connected layer is a convolution with other weights at each position.

Keras 2 has three layouts for them: for each window a matrix (1), a whole matrix from inputs to
outputs of which most is masked (2), and just the elements of that which the mask leaves (3).
"""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from refnn import numpy as jnp
from refnn.checkpoint.models.layer import Run
from refnn.checkpoint.models.layers.convolution import Sizes, Spatial
from refnn.checkpoint.models.layers.dense import Affine
from refnn.core.array import Array
from refnn.core.errors import ShapeError

Indices = NDArray[np.intp]


class LocallyConnected(Spatial, Affine, kinds="(Quant)?LocallyConnected[12]D"):
    filters: int
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Literal["valid", "same"] = "valid"
    implementation: Literal[1, 2, 3] = 1

    def call(self, run: Run, inputs: Array) -> Array:
        x = inputs.astype(run.dtype)
        x = quantizer(x) if (quantizer := self.site.quantizers.get("input")) else x
        *sizes, channels = self.channels_last(x).shape[1:]
        window, strides = self.sizes(self.kernel_size), self.sizes(self.strides)
        reaches = [0 if self.padding == "same" else n - 1 for n in window]
        places = [-((r - n) // step) for n, r, step in zip(sizes, reaches, strides)]
        if min(places) < 1 or (self.padding == "same" and self.implementation == 1):
            raise ShapeError(f"A window of {window} can't be {self.padding} on {tuple(sizes)}.")
        count, terms = math.prod(places), math.prod(window) * channels
        kernel = self.arrays["kernel"]
        if kernel.size < count * self.filters * channels:  # before any index is made
            raise ShapeError(f"The file's kernel {kernel.shape} is too small for {x.shape}.")

        sources, inside = self._sources(sizes, channels, places)
        if self.implementation == 1:
            w = run.weight("kernel", (count, terms, self.filters))
        else:
            w = run.weight("kernel").ravel()[self._indices(sources, inside, x[0].size)]
            w = jnp.where(inside[..., None], w, 0)
        y = jnp.einsum("npi,pio->npo", x.reshape(len(x), -1)[:, sources], w)
        y = self.in_format(y.reshape(len(x), *places, self.filters))
        if self.use_bias:  # which is reshaped, not transposed, if the channels come first
            y += run.weight("bias", (*places, self.filters)).reshape(y.shape[1:])
        return self.activation(y)

    def _sources(
        self, sizes: list[int], channels: int, places: list[int]
    ) -> tuple[Indices, NDArray[np.bool_]]:
        """Return `[positions, terms]`: where a flat example has each term, and whether it does."""
        window, strides = self.sizes(self.kernel_size), self.sizes(self.strides)
        starts = np.array(list(np.ndindex(*places))) * strides
        if self.padding == "same":
            starts -= np.array(window) // 2
        spots = starts[:, None] + np.array(list(np.ndindex(*window)))
        inside = ((spots >= 0) & (spots < sizes)).all(-1)
        pixels = np.ravel_multi_index(tuple(np.moveaxis(spots, -1, 0)), sizes, mode="clip")
        if self.data_format == "channels_first":
            sources = np.arange(channels)[:, None] * math.prod(sizes) + pixels[:, None]
            return sources.reshape(len(starts), -1), np.tile(inside, channels)
        sources = pixels[..., None] * channels + np.arange(channels)
        return sources.reshape(len(starts), -1), inside.repeat(channels, -1)

    def _indices(self, sources: Indices, inside: NDArray[np.bool_], size: int) -> Indices:
        """Return `[positions, terms, filters]`: where the flat kernel has each weight."""
        count = len(sources)
        targets: Indices = np.arange(count * self.filters)
        if self.data_format == "channels_first":
            targets = targets.reshape(self.filters, count).T
        targets = targets.reshape(count, 1, self.filters)
        if self.implementation == 2:
            return np.asarray(sources[..., None] * targets.size + targets)
        pairs = targets * size + sources[..., None]  # stored by output, and then by input
        return np.where(inside[..., None], np.sort(pairs[inside].ravel()).searchsorted(pairs), 0)
