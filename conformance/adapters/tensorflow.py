"""TensorFlow, with the Keras 2 that still has autocast variables (`tf-keras`).

Where a case says `jax` or `jnp` it gets the function of TensorFlow that plays the same part.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TensorFlow reads it when it is imported

import tensorflow as tf
import tf_keras
from tensorflow.python.distribute import values
from tf_keras.src.mixed_precision import autocast_variable

from refnn.conformance.adapters import Adapter
from refnn.conformance.adapters.naming import installed, picked, renamed

# The cases mirror on "/cpu:0" to "/cpu:2".
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)


def _dtype(name: Any) -> Any:
    return None if name is None else tf.as_dtype(name)


def _vjp(function: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = function(x)
    return y, lambda cotangent: tape.gradient(y, (x,), cotangent, unconnected_gradients="zero")


def _while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    return tf.while_loop(condition, lambda carry: [body(carry)], [carry])[0]


class _SpelledOptions(type):
    """Stands for `tf.Variable`, and turns "on_read" and "sum" into the members of its enums."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        enums = dict(synchronization=tf.VariableSynchronization, aggregation=tf.VariableAggregation)
        for name in enums.keys() & options:
            options[name] = enums[name][options[name].upper()]
        return tf.Variable(*args, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, tf.Variable)


class _MirroredStrategy(tf.distribute.MirroredStrategy):  # type: ignore[misc]
    local_results = tf.distribute.MirroredStrategy.experimental_local_results

    def __init__(self, devices: list[str]) -> None:
        # The default way to reduce mixes up the messages of two strategies in one process.
        super().__init__(devices, tf.distribute.ReductionToOneDevice())


class _WholeVerdict:
    def update(self, gradients: Any) -> Any:
        _, should_apply = super().update(gradients)  # type: ignore[misc]
        return should_apply


class _FixedScale(_WholeVerdict, tf.compat.v1.mixed_precision.FixedLossScale):  # type: ignore[misc]
    pass


class _DynamicScale(_WholeVerdict, tf.compat.v1.mixed_precision.DynamicLossScale):  # type: ignore[misc]
    growth_steps = tf.compat.v1.mixed_precision.DynamicLossScale.increment_period


def _loss_scale(*initial: Any, dynamic: bool = True, **options: Any) -> Any:
    if "growth_steps" in options:
        options["increment_period"] = options.pop("growth_steps")
    return (_DynamicScale if dynamic else _FixedScale)(*initial, **options)


def _loss_scale_optimizer(inner: Any, scale: Any = None) -> Any:
    """Keras takes a scale's settings, in place of the scale."""
    make = partial(tf_keras.mixed_precision.LossScaleOptimizer, inner)
    if scale is None:
        return make()
    if isinstance(scale, _FixedScale):
        return make(dynamic=False, initial_scale=float(scale()))
    return make(initial_scale=scale.initial_loss_scale, dynamic_growth_steps=scale.growth_steps)


NAMESPACES = {
    "jax": SimpleNamespace(
        jit=partial(tf.function, autograph=False),
        vjp=_vjp,
        lax=SimpleNamespace(stop_gradient=tf.stop_gradient, cond=tf.cond, while_loop=_while_loop),
    ),
    "jnp": renamed(
        picked(tf, "float16 float32 ones ones_like zeros matmul maximum sign sin square stack"),
        asarray=tf.convert_to_tensor,
        astype=tf.cast,
        dtype=lambda name: tf.as_dtype(name).as_numpy_dtype(0).dtype,
        full=tf.fill,
        mean=tf.reduce_mean,
        sum=tf.reduce_sum,
    ),
    "optax": picked(tf_keras.optimizers, "SGD Adam RMSprop"),
    "variables": renamed(
        picked(tf, "IndexedSlices GradientTape control_dependencies variable_creator_scope"),
        Variable=_SpelledOptions("Variable", (), {}),
        **vars(picked(tf.compat.v1, "assign assign_add assign_sub")),
        **vars(picked(autocast_variable, "AutoCastVariable create_autocast_variable")),
        enable_auto_cast_variables=lambda dtype, **options: (
            autocast_variable.enable_auto_cast_variables(_dtype(dtype), **options)
        ),
    ),
    "mixed_precision": SimpleNamespace(
        LossScale=_loss_scale, LossScaleOptimizer=_loss_scale_optimizer
    ),
    "distribute": renamed(
        picked(tf.distribute, "get_strategy has_strategy"),
        MirroredStrategy=_MirroredStrategy,
        **vars(picked(values, "DistributedVariable MirroredVariable")),
    ),
    "checkpoint": picked(tf.train, "Checkpoint"),
}

adapter = Adapter(
    "tensorflow",
    NAMESPACES,
    chapters=("optimizers", "variables", "autocast", "replicas", "loss_scaling", "checkpoints"),
    versions={"tensorflow": tf.__version__} | installed("tf-keras"),
    known=Path(__file__).with_suffix(".toml"),
)
