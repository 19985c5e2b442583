"""Distributions that are given by the formulas of their standard form, at `loc=0` and `scale=1`."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike
from refnn.numpy.formulas import rounded_once
from refnn.numpy.signatures import by_position

Standard: TypeAlias = Callable[..., Array]  # of a standard value, and then the shapes


class _Family:
    """`log` is the standard log density. Its parameters name those of every method."""

    def __init__(self, log: Standard, low: float, high: float, **defaults: float) -> None:
        self._log, self._low, self._high = log, low, high
        first, *shapes = inspect.signature(log).parameters.values()
        last = [first.replace(name=name, default=value) for name, value in defaults.items()]
        self._signature = inspect.Signature([first, *shapes, *last])

    def _apply(
        self, formula: Standard, args: Sequence[ArrayLike], kwargs: dict[str, ArrayLike]
    ) -> Array:
        return rounded_once(formula, *by_position(self._signature, args, kwargs))

    def _within(
        self, formula: Standard, z: Array, shapes: Sequence[Array], below: float, above: float
    ) -> Array:
        """Outside the support the formula gets a harmless value, so that gradients stay finite."""
        outside = (z < self._low) | (z > self._high)
        inner = formula(
            jnp.where(outside, min(max(self._low + 1, 0.5), self._high / 2), z), *shapes
        )
        return jnp.where(outside, jnp.where(z < self._low, below, above), inner)


class Continuous(_Family):
    """Each method takes the value, then the distribution's own parameters, `loc` and `scale`."""

    def __init__(
        self,
        logpdf: Standard,
        cdf: Standard,
        sf: Standard | None = None,
        ppf: Standard | None = None,
        low: float = -math.inf,
        high: float = math.inf,
    ) -> None:
        """Without `sf`, the distribution is symmetric about 0."""
        super().__init__(logpdf, low, high, loc=0, scale=1)
        self._cdf, self._sf, self._ppf = cdf, sf or (lambda z, *shapes: cdf(-z, *shapes)), ppf

    def _standard(self, formula: Standard, below: float, above: float) -> Standard:
        return lambda x, *rest: self._within(
            formula, (x - rest[-2]) / rest[-1], rest[:-2], below, above
        )

    def logpdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The logarithm of the density."""
        log = self._standard(self._log, -math.inf, -math.inf)
        return self._apply(lambda *xs: log(*xs) - jnp.log(xs[-1]), args, kwargs)

    def pdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The density."""
        return jnp.exp(self.logpdf(*args, **kwargs))

    def cdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The probability below the value."""
        return self._apply(self._standard(self._cdf, 0.0, 1.0), args, kwargs)

    def sf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The probability above the value."""
        return self._apply(self._standard(self._sf, 1.0, 0.0), args, kwargs)

    def ppf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The inverse of `cdf`. It raises NotImplementedError where that has no closed form."""
        if (ppf := self._ppf) is None:
            raise NotImplementedError("This quantile has no closed form. Call SciPy on the host.")

        def formula(q: Array, *rest: Array) -> Array:
            return jnp.where((q < 0) | (q > 1), math.nan, rest[-2] + rest[-1] * ppf(q, *rest[:-2]))

        return self._apply(formula, args, kwargs)


class Discrete(_Family):
    """Each method takes the count, then the distribution's own parameters, and `loc`."""

    def __init__(self, logpmf: Standard, low: float = 0, high: float = math.inf) -> None:
        super().__init__(logpmf, low, high, loc=0)

    def logpmf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The logarithm of the probability."""

        def formula(k: Array, *rest: Array) -> Array:
            z = k - rest[-1]
            z = jnp.where(z > jnp.floor(z), -1, jnp.floor(z))  # a fraction is outside too
            return self._within(self._log, z, rest[:-1], -math.inf, -math.inf)

        return self._apply(formula, args, kwargs)

    def pmf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The probability."""
        return jnp.exp(self.logpmf(*args, **kwargs))


class Multivariate:
    """A distribution of vectors, which has only a density."""

    def __init__(self, logpdf: Standard) -> None:
        self.logpdf = logpdf

    def pdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        """The exponential of `logpdf`."""
        return jnp.exp(self.logpdf(*args, **kwargs))
