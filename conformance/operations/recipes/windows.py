"""The recipes of convolution and pooling. An operation and its gradients share their geometries."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy import inf, nan

from refnn.conformance.operations.makers import (
    Values,
    edge_pairs,
    exactly,
    ordinary,
    sprinkled,
    tied,
)
from refnn.conformance.operations.recipes.calls import NUMBER, Call, Recipe, call
from refnn.core.dtypes import Shape
from refnn.ops.windows import positions


class _Conv(NamedTuple):
    x: Shape
    w: Shape
    strides: Shape
    dilation: Shape
    groups: int = 1

    def call(self, name: str, values: Values) -> Call:
        x, w, strides, dilation, groups = self
        y = (x[0], *positions(x[1:-1], w[:-2], strides, dilation), w[-1])
        params: dict[str, Any] = {"strides": strides, "dilation": dilation, "groups": groups}
        return {
            "conv": call(values(x), w, **params),
            "conv_input_grad": call(values(y), w, shape=x, **params),
            "conv_weight_grad": call(values(x), y, shape=w, **params),
        }[name]


class _Pool(NamedTuple):
    x: Shape
    window: Shape
    strides: Shape

    def call(self, name: str, values: Values) -> Call:
        if name == "sum_pool_grad":
            g = values(positions(*self))
            return call(g, shape=self.x, window=self.window, strides=self.strides)
        return call(values(self.x), window=self.window, strides=self.strides)


_Geometries = dict[str, Sequence[_Conv | _Pool]]

_CONVOLUTIONS: _Geometries = {
    "ordinary": [
        _Conv((2, 6, 4, 2), (3, 2, 2, 3), (2, 1), (1, 2)),
        _Conv((2, 7, 4), (2, 2, 6), (3,), (1,), groups=2),  # with gaps between the windows
        _Conv((2, 7, 3), (2, 1, 3), (2,), (2,), groups=3),  # depthwise
    ],
    "shapes": [
        _Conv((3, 4), (2, 6), (), (), groups=2),
        _Conv((3, 2), (2, 3), (), ()),
        _Conv((1, 3, 4, 5, 2), (2, 1, 2, 2, 2), (1, 2, 2), (1, 1, 2)),
        _Conv((2, 3, 9, 1), (2, 2, 1, 2), (1, 2), (1, 2)),  # long rows of one channel
        _Conv((1, 3, 2), (3, 1, 4), (5,), (1,), groups=2),  # depthwise, two results a channel
        _Conv((0, 4, 2), (2, 2, 3), (1,), (1,)),
        _Conv((0, 4, 2), (2, 1, 2), (1,), (1,), groups=2),
        _Conv((2, 4, 0), (2, 0, 3), (1,), (1,)),
        _Conv((2, 4, 2), (2, 2, 0), (1,), (1,)),
        _Conv((2, 0, 2), (1, 2, 3), (2,), (1,)),
    ],
    # Unrolled, the windows of the first three fill more than 2**18 elements.
    "large": [
        _Conv((11, 23, 31, 3), (4, 4, 3, 2), (1, 1), (1, 1)),
        _Conv((11, 17, 13, 11), (5, 5, 11, 1), (1, 1), (1, 1)),
        _Conv((2, 2053, 13), (11, 13, 1), (1,), (2,)),
        _Conv((5, 29, 23, 11), (2, 2, 1, 11), (1, 1), (1, 1), groups=11),
    ],
}

_POOLS: _Geometries = {
    "ordinary": [
        _Pool((2, 6, 5, 2), (1, 3, 2, 1), (1, 2, 1, 1)),
        _Pool((9, 4), (2, 2), (3, 2)),  # with gaps between the windows
    ],
    "shapes": [
        _Pool((), (), ()),
        _Pool((5,), (5,), (7,)),
        _Pool((3, 4, 3), (1, 2, 2), (2, 2, 1)),
        _Pool((1, 3, 2, 4, 2), (1, 2, 2, 2, 1), (1, 1, 1, 2, 1)),
        _Pool((0, 4, 2), (1, 2, 1), (1, 2, 1)),
        _Pool((2, 4, 0), (1, 2, 1), (1, 1, 2)),
    ],
    "large": [
        _Pool((5, 29, 23, 11), (1, 3, 2, 1), (1, 2, 2, 1)),
        _Pool((181, 191), (2, 1), (1, 3)),
        _Pool((181, 191), (1, 2), (2, 2)),
        _Pool((33, 33), (17, 17), (1, 1)),  # more terms than 16 bits can add up
    ],
}


def _recipe(name: str, geometries: _Geometries, *more_edges: Call) -> Recipe:
    def calls(group: str, values: Values) -> list[Call]:
        return [geometry.call(name, values) for geometry in geometries[group]]

    return Recipe(
        NUMBER,
        ordinary=calls("ordinary", ordinary),
        edges=[*calls("ordinary", sprinkled), *more_edges],
        shapes=calls("shapes", ordinary),
        large=calls("large", partial(ordinary, low=0)),
    )


TABLE = {
    "conv": _recipe("conv", _CONVOLUTIONS),
    "conv_input_grad": _recipe("conv_input_grad", _CONVOLUTIONS),
    "conv_weight_grad": _recipe("conv_weight_grad", _CONVOLUTIONS),
    "sum_pool": _recipe("sum_pool", _POOLS, call(edge_pairs, window=(1, 2), strides=(1, 1))),
    "sum_pool_grad": _recipe("sum_pool_grad", _POOLS),
    "max_pool": _recipe(
        "max_pool",
        _POOLS,
        call(edge_pairs, window=(1, 2), strides=(1, 1)),
        call(tied((6, 7)), window=(2, 3), strides=(1, 1)),
        call(exactly([-inf, -inf, -inf, 1, nan, 2, 2, 2]), window=(2,), strides=(1,)),
    ),
}
