"""A ResNet is a wide convolution, four groups of residual blocks, and a linear classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.layers.basic import Linear
from refnn.layers.batch_norm import BatchNorm
from refnn.layers.convolution import Conv2D
from refnn.layers.pooling import max_pool
from refnn.modules.module import Module
from refnn.nets import residual

_BASIC = {
    "bottleneck": False,
    "channels_per_group": (64, 128, 256, 512),
    "use_projection": (False, True, True, True),
}
_BOTTLENECK = {
    "bottleneck": True,
    "channels_per_group": (256, 512, 1024, 2048),
    "use_projection": (True, True, True, True),
}
_BATCH_NORM = {**residual.AFFINE, "decay_rate": 0.9, "eps": 1e-5}
_INITIAL_CONV = {"output_channels": 64, "kernel_shape": 7, "stride": 2, "with_bias": False}


class ResNet(Module):
    """Maps images `[N, H, W, C]` to logits `[N, num_classes]`, which start as zeros.

    `bn_config`, `logits_config` and `initial_conv_config` override arguments of every `BatchNorm`,
    of the last `Linear` and of the first `Conv2D`. `resnet_v2` normalizes before each convolution
    rather than after it. A sequence that hasn't one value for each group raises ValueError.

    >>> import refnn as hk
    >>> with hk.new_context(rng=0):
    ...     net = hk.nets.ResNet([1, 1, 1, 1], 10, channels_per_group=[8, 8, 16, 16])
    ...     net(jnp.ones([2, 32, 32, 3]), is_training=True).shape
    (2, 10)
    """

    CONFIGS: ClassVar[dict[int, dict[str, Any]]] = {
        18: {"blocks_per_group": (2, 2, 2, 2), **_BASIC},
        34: {"blocks_per_group": (3, 4, 6, 3), **_BASIC},
        50: {"blocks_per_group": (3, 4, 6, 3), **_BOTTLENECK},
        101: {"blocks_per_group": (3, 4, 23, 3), **_BOTTLENECK},
        152: {"blocks_per_group": (3, 8, 36, 3), **_BOTTLENECK},
        200: {"blocks_per_group": (3, 24, 36, 3), **_BOTTLENECK},
    }
    BlockGroup = residual.BlockGroup
    BlockV1 = residual.BlockV1
    BlockV2 = residual.BlockV2

    def __init__(
        self,
        blocks_per_group: Sequence[int],
        num_classes: int,
        bn_config: Mapping[str, Any] | None = None,
        resnet_v2: bool = False,
        bottleneck: bool = True,
        channels_per_group: Sequence[int] = (256, 512, 1024, 2048),
        use_projection: Sequence[bool] = (True, True, True, True),
        logits_config: Mapping[str, Any] | None = None,
        name: str | None = None,
        initial_conv_config: Mapping[str, Any] | None = None,
        strides: Sequence[int] = (1, 2, 2, 2),
    ) -> None:
        super().__init__(name=name)
        _check_four_groups(
            blocks_per_group=blocks_per_group,
            channels_per_group=channels_per_group,
            strides=strides,
            use_projection=use_projection,
        )
        norm: dict[str, Any] = {**_BATCH_NORM, **(bn_config or {})}
        first = {**_INITIAL_CONV, "name": "initial_conv", **(initial_conv_config or {})}
        last: dict[str, Any] = {"w_init": jnp.zeros, "name": "logits", **(logits_config or {})}
        self.resnet_v2 = resnet_v2
        self.initial_conv = Conv2D(**first)
        if not resnet_v2:
            self.initial_batchnorm = BatchNorm(name="initial_batchnorm", **norm)
        groups = zip(channels_per_group, blocks_per_group, strides, use_projection)
        self.block_groups = [
            residual.BlockGroup(
                channels, blocks, stride, norm, resnet_v2, bottleneck, projects, f"block_group_{i}"
            )
            for i, (channels, blocks, stride, projects) in enumerate(groups)
        ]
        if resnet_v2:
            self.final_batchnorm = BatchNorm(name="final_batchnorm", **norm)
        self.logits = Linear(num_classes, **last)

    def __call__(
        self, inputs: ArrayLike, is_training: bool, test_local_stats: bool = False
    ) -> Array:
        x = jnp.asarray(inputs)
        if x.ndim != 4:
            raise ShapeError(
                f"A ResNet takes images [N, H, W, C], not {x.shape}. For one, write `x[None]`."
            )
        x = self.initial_conv(x)
        if not self.resnet_v2:
            x = nn.relu(self.initial_batchnorm(x, is_training, test_local_stats))
        x = max_pool(x, (3, 3, 1), (2, 2, 1), "SAME")
        for group in self.block_groups:
            x = group(x, is_training, test_local_stats)
        if self.resnet_v2:
            x = nn.relu(self.final_batchnorm(x, is_training, test_local_stats))
        return self.logits(jnp.mean(x, axis=(1, 2)))


class _Standard(ResNet):
    """A ResNet whose sizes are `CONFIGS[_depth]`."""

    _depth: ClassVar[int]

    def __init__(
        self,
        num_classes: int,
        bn_config: Mapping[str, Any] | None = None,
        resnet_v2: bool = False,
        logits_config: Mapping[str, Any] | None = None,
        name: str | None = None,
        initial_conv_config: Mapping[str, Any] | None = None,
        strides: Sequence[int] = (1, 2, 2, 2),
    ) -> None:
        super().__init__(
            num_classes=num_classes,
            bn_config=bn_config,
            resnet_v2=resnet_v2,
            logits_config=logits_config,
            name=name,
            initial_conv_config=initial_conv_config,
            strides=strides,
            **ResNet.CONFIGS[self._depth],
        )


class ResNet18(_Standard):
    """The `ResNet` of 18 layers, in basic blocks."""

    _depth = 18


class ResNet34(_Standard):
    """The `ResNet` of 34 layers, in basic blocks."""

    _depth = 34


class ResNet50(_Standard):
    """The `ResNet` of 50 layers, in bottleneck blocks."""

    _depth = 50


class ResNet101(_Standard):
    """The `ResNet` of 101 layers, in bottleneck blocks."""

    _depth = 101


class ResNet152(_Standard):
    """The `ResNet` of 152 layers, in bottleneck blocks."""

    _depth = 152


class ResNet200(_Standard):
    """The `ResNet` of 200 layers, in bottleneck blocks."""

    _depth = 200


def _check_four_groups(**arguments: Sequence[object]) -> None:
    for name, values in arguments.items():
        if len(values) != 4:
            raise ValueError(
                f"`{name}` must be of length 4 not {len(values)}: give a value for each group of "
                "blocks."
            )
