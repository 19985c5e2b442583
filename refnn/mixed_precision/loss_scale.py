"""A LossScale is a DynamicLossScale that keeps its leaves in Variables, and so changes in place.

It has no rule of its own: it reads a DynamicLossScale out, adjusts that, and writes it back.
"""

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.typing import ArrayLike, PyTree
from refnn.distribute.replicas import collective, peers
from refnn.distribute.strategy import get_strategy
from refnn.mixed_precision.scales import DynamicLossScale, all_finite
from refnn.variables import IndexedSlices, Variable
from refnn.variables.static import Static

_LEAVES = ("scale", "good_steps", "skips")


class LossScale:
    """A loss scale for tapes and optimizer objects. Call it for the current value, in float32.

    A dynamic one grows by `multiplier` after `growth_steps` good steps in a row, and falls by as
    much after a bad one, as far as `minimum`. A fixed one under `minimum` raises ValueError, as
    does any setting that isn't a positive number.

    >>> scale = LossScale(8)
    >>> scale.update([float("inf")]), scale()
    (Array(False, dtype=bool), Array(4., dtype=float32))
    """

    initial = Static[float]()
    dynamic = Static[bool]()

    def __init__(
        self,
        initial: float = 2**15,
        *,
        dynamic: bool = True,
        growth_steps: int = 2000,
        multiplier: float = 2,
        minimum: float = 1,
    ) -> None:
        self._start = DynamicLossScale(initial, 0, growth_steps, multiplier, minimum)
        self.initial, self.dynamic = float(initial), bool(dynamic)
        self.growth_steps, self.multiplier = self._start.period, self._start.factor
        self.minimum: float = self._start.min_loss_scale
        if not dynamic and self.initial < self.minimum:
            raise ValueError(
                f"A fixed loss scale must be at least {self.minimum:g}, but is {self.initial:g}. "
                "If that is meant, pass a lower `minimum`."
            )
        self._variables = {
            name: get_strategy().make_variable(initial_value=leaf, name=name, trainable=False)
            for name, leaf in zip(_LEAVES, tree.leaves(self._start), strict=True)
            if dynamic
        }

    def __call__(self) -> Array:
        if self.dynamic:
            return self._variables["scale"].stored()
        return jnp.asarray(self.initial, jnp.float32)

    def update(self, grads: PyTree) -> Array:
        """Adjust the scale to a tree of gradients, and return whether to apply them.

        Replicas get one answer, about all their gradients. A fixed scale always says yes.
        """
        return collective(self._update_together, grads) if self.dynamic else jnp.asarray(True)

    def _update_together(self, grads: list[PyTree]) -> Array:
        finite = peers().all(all_finite(grads), "updates a loss scale")
        self.write(self.read().adjust(finite))
        return finite

    def read(self) -> DynamicLossScale:
        """Return the state of a dynamic scale, as a tree."""
        return self._start.with_state(*[v.stored() for v in self._variables.values()])

    def write(self, scale: DynamicLossScale) -> None:
        """Store what `read` returned, once adjusted. Replicas do this in a collective."""
        for variable, leaf in zip(self._variables.values(), tree.leaves(scale), strict=True):
            variable.assign(leaf)

    def state_variables(self) -> dict[str, Variable]:
        """Return "scale", "good_steps" and "skips", for a checkpoint. A fixed scale has none."""
        return dict(self._variables)

    def __repr__(self) -> str:
        if not self.dynamic:
            return f"LossScale({self.initial}, dynamic=False)"
        return (
            f"LossScale({self.initial}, growth_steps={self.growth_steps}, "
            f"multiplier={self.multiplier}, minimum={self.minimum})"
        )


def check_loss_scale(scale: object) -> None:
    """Raise ValueError unless `scale` is a LossScale."""
    if not isinstance(scale, LossScale):
        raise ValueError(
            f"The loss scale must be an instance of LossScale, but is {scale!r}. For a constant, "
            "pass `LossScale(value, dynamic=False)`."
        )


def unscaled(gradients: PyTree, scale: Array) -> PyTree:
    """Multiply gradients by the reciprocal of `scale`. Each keeps its dtype, and None stays."""
    reciprocal = 1 / scale

    def unscale(gradient: ArrayLike | IndexedSlices) -> PyTree:
        if isinstance(gradient, IndexedSlices):
            return gradient._replace(values=unscale(jnp.asarray(gradient.values)))
        gradient = jnp.asarray(gradient)
        return (gradient * reciprocal).astype(gradient.dtype)

    return tree.map(unscale, gradients, is_leaf=lambda g: isinstance(g, IndexedSlices))
