"""A moving average is the simplest layer with state: it remembers what it has been shown."""

from collections.abc import Sequence

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import accumulator
from refnn.core.typing import ArrayLike, DTypeLike, Scalar
from refnn.initializers import Constant
from refnn.modules.context import ABSENT, get_state, set_state
from refnn.modules.frame import current_frame
from refnn.modules.module import Module

_SETTLED = 2**30  # a count at which `decay**counter` has vanished for any decay below 1


class ExponentialMovingAverage(Module):
    """Each call does `hidden = decay * hidden + (1 - decay) * value`, and returns the average.

    `hidden` starts at zero, which drags early averages down. There are two remedies, and asking
    for both raises ValueError. With `zero_debias`, the average after t calls is
    `hidden / (1 - decay**t)`. With a `warmup_length`, that many calls just copy the value.

    The state of 16-bit values is float32. In bfloat16, a decay of 0.999 would round to 1.
    State that has only an `average`, such as one from Keras, is taken to have a long history.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     ema = hk.ExponentialMovingAverage(decay=0.5)
    ...     ema(3.0).item(), ema(6.0).item()
    (3.0, 5.0)
    """

    def __init__(
        self,
        decay: Scalar,
        zero_debias: bool = True,
        warmup_length: int = 0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if warmup_length < 0:
            raise ValueError(f"`warmup_length` counts calls, so it can't be {warmup_length}.")
        if warmup_length and zero_debias:
            raise ValueError(
                "After a warm-up the average has no bias towards zero to correct. "
                "Pass `zero_debias=False` with a `warmup_length`."
            )
        self.decay, self.zero_debias, self.warmup_length = decay, zero_debias, warmup_length

    def __call__(self, value: ArrayLike, update_stats: bool = True) -> Array:
        """Return the average with `value` included, and remember it if `update_stats`."""
        value = jnp.asarray(value)
        given = _has_state("average") and not _has_state("hidden")
        first_count = Constant(_SETTLED if given else -self.warmup_length)
        counter = get_state("counter", (), jnp.int32, first_count) + 1
        dtype = jnp.result_type(value.dtype, 1.0)  # the average of integers is a float
        start = Constant(self.average) if given else jnp.zeros
        hidden = get_state("hidden", value.shape, accumulator(dtype), start)

        decay = jnp.asarray(self.decay, accumulator(dtype))
        if self.warmup_length:
            decay = jnp.where(counter > 0, decay, 0)
        hidden = decay * hidden + (1 - decay) * value
        average: Array = hidden / (1.0 - decay**counter) if self.zero_debias else hidden

        if update_stats:
            for name, entry in dict(counter=counter, hidden=hidden, average=average).items():
                set_state(name, entry)
        return average.astype(dtype)

    def initialize(self, shape: Sequence[int] | Array, dtype: DTypeLike = jnp.float32) -> None:
        """Make an average of zeros, unless there is one. `shape` may be an array to imitate."""
        if _has_state("average"):
            return
        if hasattr(shape, "shape"):
            example = jnp.asarray(shape)
            shape, dtype = example.shape, example.dtype
        for name in ("hidden", "average"):
            get_state(name, shape, accumulator(jnp.result_type(dtype, 1.0)), jnp.zeros)

    @property
    def average(self) -> Array:
        """The latest average, as stored. ValueError before the first update or `initialize`."""
        return jnp.asarray(get_state("average"))


def _has_state(name: str) -> bool:
    frame = current_frame("get_state")
    return frame.context.state.get(frame.path, name) is not ABSENT
