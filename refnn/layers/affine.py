"""After normalizing, a layer scales and offsets: by parameters of its own, or by what is passed."""

from collections.abc import Sequence

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import DType
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer
from refnn.modules.context import get_parameter
from refnn.modules.methods import transparent
from refnn.modules.module import Module


class ScaledAndOffset(Module):
    """What BatchNorm, LayerNorm, GroupNorm and RMSNorm share."""

    def __init__(
        self,
        create_scale: bool,
        create_offset: bool,
        scale_init: Initializer | None,
        offset_init: Initializer | None,
        name: str | None,
    ) -> None:
        super().__init__(name=name)
        _check_initializer("scale", create_scale, scale_init)
        _check_initializer("offset", create_offset, offset_init)
        self.create_scale, self.scale_init = create_scale, scale_init or jnp.ones
        self.create_offset, self.offset_init = create_offset, offset_init or jnp.zeros

    @transparent
    def _scale_and_offset(
        self, shape: Sequence[int], dtype: DType, scale: ArrayLike | None, offset: ArrayLike | None
    ) -> tuple[Array, Array]:
        """Each is a parameter if the layer creates it, or else what was passed, or else neutral."""
        if self.create_scale:
            _check_absent("scale", scale)
            scale = get_parameter("scale", shape, dtype, self.scale_init)
        if self.create_offset:
            _check_absent("offset", offset)
            offset = get_parameter("offset", shape, dtype, self.offset_init)
        return (
            jnp.asarray(1.0 if scale is None else scale),
            jnp.asarray(0.0 if offset is None else offset),
        )


def _check_initializer(name: str, created: bool, init: Initializer | None) -> None:
    """Raise ValueError if there is an initializer for a parameter that won't exist."""
    if init is not None and not created:
        raise ValueError(
            f"`{name}_init` has nothing to initialize. Drop it, or pass `create_{name}=True`."
        )


def _check_absent(name: str, given: object) -> None:
    if given is not None:
        raise ValueError(
            f"This layer learns its own {name}. To pass one, build it with `create_{name}=False`."
        )
