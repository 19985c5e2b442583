"""Optimizers as pure functions, with Optax's names, arithmetic and states.

base             what a gradient transformation is, and how transformations combine
transformations  scaling, momentum, clipping and weight decay
moments          steps that adapt to the gradient's size
optimizers       the usual chains of those
factored         Adafactor, which keeps a row and a column for each matrix
schedules        numbers that change from step to step
multifactor      more of those, for a loop that runs in Python, as Trax's does
losses           what to minimize
objects          optimizers that write Variables, and keep their state in `slots`
case_optimizer   an optimizer object that shares the variables out among others
triples          the `(init, update, get_params)` optimizers of JAX's examples
bop              Bop, which trains binary weights without latent ones
"""

from importlib import import_module
from typing import TYPE_CHECKING

from refnn.optim.base import GradientTransformation, OptState, apply_updates, chain, masked
from refnn.optim.bop import bop
from refnn.optim.factored import adafactor
from refnn.optim.losses import (
    l2_loss,
    sigmoid_binary_cross_entropy,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from refnn.optim.optimizers import adam, adamw, rmsprop, sgd
from refnn.optim.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    linear_schedule,
    warmup_cosine_decay_schedule,
)
from refnn.optim.transformations import (
    add_decayed_weights,
    clip_by_global_norm,
    global_norm,
    scale,
    scale_by_schedule,
    trace,
)

__all__ = [
    "SGD", "Adam", "Bop", "CaseOptimizer", "GradientTransformation", "OptState", "Optimizer",
    "RMSprop", "adafactor", "adam", "adamw", "add_decayed_weights", "apply_updates", "bop", "chain",
    "clip_by_global_norm", "constant_schedule", "cosine_decay_schedule", "global_norm", "l2_loss",
    "linear_schedule", "masked", "rmsprop", "scale", "scale_by_schedule", "sgd",
    "sigmoid_binary_cross_entropy", "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels", "trace", "warmup_cosine_decay_schedule",
]  # fmt: skip

# The objects bring in variables, replicas and number formats, so they are imported on first use.
if TYPE_CHECKING:
    from refnn.optim.case_optimizer import CaseOptimizer
    from refnn.optim.objects import SGD, Adam, Bop, Optimizer, RMSprop
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'refnn.optim' has no attribute {name!r}")
        home = "case_optimizer" if name == "CaseOptimizer" else "objects"
        return globals().setdefault(name, getattr(import_module(f"refnn.optim.{home}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
