"""An optimizer answers an overflow by skipping the step, and lowering the scale for the next one.

The step is computed all the same, and a `where` keeps the old values. So nothing branches, and
nothing waits to learn whether the gradients were finite.
"""

from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.typing import ArrayLike, PyTree
from refnn.mixed_precision.loss_scale import LossScale, check_loss_scale, unscaled
from refnn.mixed_precision.scales import all_finite
from refnn.mixed_precision.tape import LossScaleGradientTape
from refnn.numpy.promotion import as_float
from refnn.ops.elementwise import widened
from refnn.optim.objects import Gradient, Gradients, Loss, Optimizer
from refnn.optim.slots import Saved
from refnn.variables import GradientTape, Variable
from refnn.variables.static import Static


class LossScaleOptimizer(Optimizer):
    """Wraps an optimizer object, with `scale`, or else a dynamic `LossScale()`.

    `minimize` does everything. With a tape of your own, differentiate `get_scaled_loss(loss)` and
    give `apply_gradients` the result of `get_unscaled_gradients`. If a gradient isn't finite, a
    dynamic scale falls, `iterations` counts the step, and nothing else changes.

    >>> from refnn.optim import SGD
    >>> w, optimizer = Variable(1.0), LossScaleOptimizer(SGD(0.125))
    >>> for _ in range(2):
    ...     optimizer.minimize(lambda: 3 * w.value().astype("float16"), [w])
    ...     print(float(w), float(optimizer.loss_scale))
    1.0 16384.0
    0.625 16384.0
    """

    inner_optimizer = Static[Optimizer]()

    def __init__(self, optimizer: Optimizer, scale: LossScale | None = None) -> None:
        if isinstance(optimizer, LossScaleOptimizer):
            raise TypeError("This optimizer scales its loss already. Wrap its `inner_optimizer`.")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"LossScaleOptimizer wraps an optimizer object, such as `optim.Adam(1e-3)`, not "
                f"{type(optimizer).__name__}. `optim.Optimizer(transformation)` makes one."
            )
        self._scale = LossScale() if scale is None else scale
        check_loss_scale(self._scale)
        self.inner_optimizer = optimizer
        self.iterations = optimizer.iterations

    @property
    def loss_scale(self) -> Array:
        """The current scale, in float32."""
        return self._scale()

    @property
    def dynamic(self) -> bool:
        """Whether the scale changes, and steps can be skipped."""
        return self._scale.dynamic

    @property
    def initial_scale(self) -> float:
        """The scale at the start."""
        return self._scale.initial

    @property
    def dynamic_counter(self) -> Variable | None:
        """The number of good steps since the scale last changed, or None if it is fixed."""
        return self._scale.state_variables().get("good_steps")

    @property
    def dynamic_growth_steps(self) -> int | None:
        """The number of good steps after which the scale grows, or None if it is fixed."""
        return self._scale.growth_steps if self.dynamic else None

    def get_scaled_loss(self, loss: Loss) -> Loss:
        """Return the loss times the scale, in the loss's dtype. For a function, return one."""
        if callable(loss):
            return lambda: self.get_scaled_loss(loss())
        return tree.map(self._scaled, loss)

    def _scaled(self, leaf: ArrayLike) -> Array:
        loss, factor = jnp.asarray(leaf), self.loss_scale
        dtype = as_float(loss).dtype
        if self.dynamic:  # a loss that overflows takes its gradients with it, and so is skipped
            factor = jnp.where(jnp.isinf((loss * factor).astype(dtype)), jnp.inf, factor)
        return (loss * factor).astype(dtype)

    def get_unscaled_gradients(self, grads: PyTree) -> PyTree:
        """Return a tree of gradients times the scale's reciprocal. None stays None."""
        return unscaled(grads, self.loss_scale)

    def _gradients(
        self, loss: Loss, var_list: PyTree, tape: GradientTape
    ) -> list[tuple[Gradient, Variable]]:
        if isinstance(tape, LossScaleGradientTape):
            raise TypeError(
                "This optimizer and this tape would both scale the loss. Use a plain GradientTape, "
                "or give the tape to the `inner_optimizer`."
            )
        # As a function, so that even a loss which is already computed is scaled on the tape.
        scaled = self.get_scaled_loss(loss if callable(loss) else lambda: loss)
        pairs = self.inner_optimizer._gradients(scaled, var_list, tape)
        # A float16 variable's gradient would underflow again if it were unscaled in its own dtype.
        gradients = self.get_unscaled_gradients(tree.map(widened, [g for g, _ in pairs]))
        return list(zip(gradients, [variable for _, variable in pairs], strict=True))

    def _step(
        self, gradients: Gradients, variables: Sequence[Variable], keep: Array | None
    ) -> None:
        if not self.dynamic:
            return self.inner_optimizer._step(gradients, variables, keep)
        finite = all_finite(gradients)
        adjusted = self._scale.read().adjust(finite)
        self.inner_optimizer._step(gradients, variables, finite if keep is None else keep & finite)
        # Last, so that a step which raises changes nothing.
        self._scale.write(adjusted)

    @property
    def built(self) -> bool:
        """Whether the inner optimizer's state has been made."""
        return self.inner_optimizer.built

    def build(self, var_list: PyTree) -> None:
        """Make the inner optimizer's state for a tree of variables now."""
        self.inner_optimizer.build(var_list)

    def state_variables(self) -> dict[str, Variable]:
        """Return the inner optimizer's variables, and the scale's under "loss_scale/"."""
        return {**self.inner_optimizer.state_variables(), **self._scale_variables()}

    def _is_deferred(self, name: str) -> bool:
        return self.inner_optimizer._is_deferred(name)

    def restore_later(self, values: Saved) -> None:
        """Take on the saved values of `state_variables()`. The scale is set at once."""
        self.check_restore(values)
        own = self._scale_variables()
        self.inner_optimizer.restore_later({n: x for n, x in values.items() if n not in own})
        for name, variable in own.items():
            variable.assign(values[name])

    def _scale_variables(self) -> dict[str, Variable]:
        return {f"loss_scale/{name}": v for name, v in self._scale.state_variables().items()}
