"""A tape can answer an overflow without losing the step: it walks backward again, at a lower scale.

The forward pass doesn't depend on the scale, which enters only in the seed of the backward pass.
So the retry is a `while_loop` over the recording, and `jit` can compile it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from refnn import tree
from refnn.core.array import Array
from refnn.core.autodiff import Source
from refnn.core.identities import stop_gradient
from refnn.core.interpreter import current
from refnn.core.operation import Derivatives
from refnn.distribute.replicas import collective, current_replica, peers
from refnn.mixed_precision.loss_scale import LossScale, check_loss_scale, unscaled
from refnn.mixed_precision.scales import DynamicLossScale, all_finite
from refnn.ops.elementwise import overwrite
from refnn.transforms.control.while_loop import while_loop
from refnn.variables import GradientTape

Backward = Callable[[Array], Derivatives]  # from a scale to unscaled gradients


class _Attempt(NamedTuple):
    gradients: list[Derivatives]  # of each replica
    used: Array  # the scale that they were computed at
    adjusted: DynamicLossScale
    again: Array


class LossScaleGradientTape(GradientTape):
    """A GradientTape that scales the loss and unscales the gradients.

    While any replica's gradients aren't finite, `gradient` lowers a dynamic scale and tries again.
    At the minimum, or with a fixed scale, it returns them as they are. Anything but a LossScale
    raises ValueError.

    >>> from refnn.variables import Variable
    >>> x, scale = Variable(1.0), LossScale(2**20)
    >>> with LossScaleGradientTape(scale) as tape:
    ...     y = 3 * x.value().astype("float16")
    >>> float(tape.gradient(y, x)), float(scale())
    (3.0, 16384.0)
    """

    def __init__(
        self, loss_scale: LossScale, persistent: bool = False, watch_accessed_variables: bool = True
    ) -> None:
        check_loss_scale(loss_scale)
        super().__init__(persistent, watch_accessed_variables)
        self._scale = loss_scale

    def _differentiate(
        self, targets: Sequence[Array], seeds: Sequence[Array], sources: Sequence[Source]
    ) -> Derivatives:
        def backward(scale: Array) -> Derivatives:
            scaled = [(seed * scale).astype(seed.dtype) for seed in seeds]
            return list(unscaled(self._backward(targets, scaled, sources), scale))

        gradients = backward(self._scale())
        if not self._scale.dynamic:
            return gradients
        first: tuple[Backward, Derivatives] = backward, gradients
        last = collective(self._retry_together, first)
        replica = current_replica()
        gradients = last.gradients[replica.index if replica else 0]
        if not (last.used.traced or any(map(current().differentiates, [*targets, *seeds]))):
            return gradients
        # A second derivative can't see into a collective, and would get NaN from failed attempts.
        # So it goes through a repeat of the last one, which `jit` drops if none is ever taken.
        repeated = backward(stop_gradient(last.used))
        return list(tree.map(overwrite, list(repeated), list(gradients)))

    def _retry_together(self, replicas: list[tuple[Backward, Derivatives]]) -> _Attempt:
        def retry(failed: _Attempt) -> _Attempt:
            scale = failed.adjusted
            return _judged([backward(scale.loss_scale) for backward, _ in replicas], scale)

        last = _judged([gradients for _, gradients in replicas], self._scale.read())
        if last.again.traced or last.again:  # most steps needn't pay for tracing the loop
            last = while_loop(lambda attempt: attempt.again, retry, last)
        self._scale.write(last.adjusted)
        return last


def _judged(gradients: list[Derivatives], scale: DynamicLossScale) -> _Attempt:
    finite = peers().all(all_finite(gradients), "checks scaled gradients")
    again = ~finite & (scale.loss_scale > scale.min_loss_scale)
    return _Attempt(gradients, scale.loss_scale, scale.adjust(finite), again)
