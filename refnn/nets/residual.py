"""A residual block adds a few convolutions of its input to that input."""

from collections.abc import Mapping, Sequence
from typing import Any

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.layers.batch_norm import BatchNorm
from refnn.layers.convolution import Conv2D, ConvND
from refnn.modules.module import Module

AFFINE: dict[str, bool] = {"create_scale": True, "create_offset": True}


class BlockV1(Module):
    """`relu(x + f(x))`, where each convolution of `f` is followed by a batch norm.

    With `use_projection`, a 1x1 convolution gives the shortcut `x` the shape of `f(x)`.
    """

    def __init__(
        self,
        channels: int,
        stride: int | Sequence[int],
        use_projection: bool,
        bn_config: Mapping[str, Any],
        bottleneck: bool,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        config = {**AFFINE, "decay_rate": 0.999, **bn_config}
        self.use_projection = use_projection
        if use_projection:
            self.proj_conv = _conv(channels, 1, stride, "shortcut_conv")
            self.proj_batchnorm = BatchNorm(name="shortcut_batchnorm", **config)
        # A bottleneck's last scale starts at zero, so the block starts as its shortcut.
        configs = [config, config, {"scale_init": jnp.zeros, **config}]
        self.layers = _layers(channels, stride, bottleneck, configs)

    def __call__(self, inputs: Array, is_training: bool, test_local_stats: bool) -> Array:
        x = shortcut = inputs
        if self.use_projection:
            shortcut = self.proj_batchnorm(self.proj_conv(x), is_training, test_local_stats)
        for depth, (conv, norm) in enumerate(self.layers):
            x = norm(conv(nn.relu(x) if depth else x), is_training, test_local_stats)
        return nn.relu(x + shortcut)


class BlockV2(Module):
    """`x + f(x)`, where each convolution of `f` follows a batch norm and a relu.

    With `use_projection`, the shortcut is a 1x1 convolution of the first relu's result.
    """

    def __init__(
        self,
        channels: int,
        stride: int | Sequence[int],
        use_projection: bool,
        bn_config: Mapping[str, Any],
        bottleneck: bool,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.use_projection = use_projection
        if use_projection:
            self.proj_conv = _conv(channels, 1, stride, "shortcut_conv")
        self.layers = _layers(channels, stride, bottleneck, [{**AFFINE, **bn_config}] * 3)

    def __call__(self, inputs: Array, is_training: bool, test_local_stats: bool) -> Array:
        x = shortcut = jnp.asarray(inputs)
        for depth, (conv, norm) in enumerate(self.layers):
            x = nn.relu(norm(x, is_training, test_local_stats))
            if depth == 0 and self.use_projection:
                shortcut = self.proj_conv(x)
            x = conv(x)
        return x + shortcut


class BlockGroup(Module):
    """`num_blocks` blocks in a row. Only the first strides and projects."""

    def __init__(
        self,
        channels: int,
        num_blocks: int,
        stride: int | Sequence[int],
        bn_config: Mapping[str, Any],
        resnet_v2: bool,
        bottleneck: bool,
        use_projection: bool,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        block = BlockV2 if resnet_v2 else BlockV1
        self.blocks = [
            block(
                channels,
                stride=stride if number == 0 else 1,
                use_projection=number == 0 and use_projection,
                bn_config=bn_config,
                bottleneck=bottleneck,
                name=f"block_{number}",
            )
            for number in range(num_blocks)
        ]

    def __call__(self, inputs: Array, is_training: bool, test_local_stats: bool) -> Array:
        x = jnp.asarray(inputs)
        for block in self.blocks:
            x = block(x, is_training, test_local_stats)
        return x


def _layers(
    channels: int, stride: int | Sequence[int], bottleneck: bool, configs: list[dict[str, Any]]
) -> tuple[tuple[ConvND, BatchNorm], ...]:
    """Return a block's convolutions, each with the batch norm of the same number."""
    plan: list[tuple[int, int, int | Sequence[int]]]  # channels, kernel and stride
    if bottleneck:
        plan = [(channels // 4, 1, 1), (channels // 4, 3, stride), (channels, 1, 1)]
    else:
        plan = [(channels, 3, stride), (channels, 3, 1)]
    return tuple(
        (_conv(*sizes, f"conv_{number}"), BatchNorm(name=f"batchnorm_{number}", **configs[number]))
        for number, sizes in enumerate(plan)
    )


def _conv(channels: int, kernel: int, stride: int | Sequence[int], name: str) -> ConvND:
    conv: ConvND = Conv2D(channels, kernel, stride, with_bias=False, name=name)
    return conv
