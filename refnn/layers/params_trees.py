"""A layer with state can follow all of a model's parameters, with an instance named after each."""

import re
from collections.abc import Callable

from refnn import data_structures
from refnn.core.typing import ArrayLike, Scalar
from refnn.layers.moving_averages import ExponentialMovingAverage
from refnn.layers.spectral_norm import SpectralNorm
from refnn.modules.bundles import Bundles, Params
from refnn.modules.module import Module


class EMAParamsTree(Module):
    """Keeps an ExponentialMovingAverage of each parameter, and returns the tree of averages.

    A parameter passes unchanged if `ignore_regex` matches the start of its "module/name".

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     ema = hk.EMAParamsTree(decay=0.5)
    ...     [ema({"linear": {"w": w}})["linear"]["w"].item() for w in (3.0, 6.0)]
    [3.0, 5.0]
    """

    def __init__(
        self,
        decay: Scalar,
        zero_debias: bool = True,
        warmup_length: int = 0,
        ignore_regex: str = "",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.decay, self.zero_debias, self.warmup_length = decay, zero_debias, warmup_length
        self.ignore_regex = ignore_regex

    def __call__(self, tree: Params, update_stats: bool = True) -> Bundles:
        def average(name: str, value: ArrayLike) -> ArrayLike:
            name = name.replace("~", "_tilde_")
            ema = ExponentialMovingAverage(self.decay, self.zero_debias, self.warmup_length, name)
            return ema(value, update_stats)

        return _map_named(average, tree, self.ignore_regex)


class SNParamsTree(Module):
    """Applies a SpectralNorm of its own to each parameter, and returns the tree of results.

    A parameter passes unchanged if `ignore_regex` matches the start of its "module/name". Biases
    must, as with `ignore_regex=".*/b$"`: a vector raises ValueError.
    """

    def __init__(
        self, eps: float = 1e-4, n_steps: int = 1, ignore_regex: str = "", name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.eps, self.n_steps, self.ignore_regex = eps, n_steps, ignore_regex

    def __call__(self, tree: Params, update_stats: bool = True) -> Bundles:
        def normalize(name: str, value: ArrayLike) -> ArrayLike:
            name = name.replace("~", "_tilde")  # one underscore short, as in Haiku's checkpoints
            return SpectralNorm(self.eps, self.n_steps, name)(value, update_stats)

        return _map_named(normalize, tree, self.ignore_regex)


def _map_named(
    layer: Callable[[str, ArrayLike], ArrayLike], params: Params, ignore_regex: str
) -> Bundles:
    """Call `layer(name, value)` on what isn't ignored. The name is the path, with "__" for "/"."""

    def visit(module: str, name: str, value: ArrayLike) -> ArrayLike:
        path = f"{module}/{name}"
        if ignore_regex and re.match(ignore_regex, path):
            return value
        return layer(path.replace("/", "__"), value)

    return data_structures.map(visit, params)
