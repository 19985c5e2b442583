"""Larq, on the adapter for TensorFlow. Its layers are Keras's, not modules, and have no place."""

from pathlib import Path

# TensorFlow's adapter comes first, to choose the Keras that Larq needs.
from refnn.conformance.adapters import tensorflow  # isort: split

import larq
import tf_keras
from larq.quantized_variable import QuantizedVariable

from refnn.conformance.adapters import Adapter
from refnn.conformance.adapters.naming import installed, picked, renamed

_variables = renamed(
    tensorflow.NAMESPACES["variables"],
    QuantizedVariable=QuantizedVariable,
    **vars(picked(larq.context, "quantized_scope should_quantize")),
)
_quant = renamed(
    larq.quantizers,
    get_quantizer=larq.quantizers.get,
    WeightClip=larq.constraints.WeightClip,
    FlipRatio=larq.metrics.FlipRatio,
    **vars(picked(larq.math, "sign heaviside")),
    **vars(picked(larq.activations, "hard_tanh leaky_tanh")),
)
# CaseOptimizer takes only the legacy optimizers.
_optimizers = renamed(
    picked(tf_keras.optimizers.legacy, "SGD Adam"),
    **vars(picked(larq.optimizers, "Bop CaseOptimizer")),
)

adapter = Adapter(
    "larq",
    tensorflow.NAMESPACES | {"variables": _variables, "quant": _quant, "optax": _optimizers},
    chapters=("quantization",),
    versions={**tensorflow.adapter.versions, **installed("larq")},
    known=Path(__file__).with_suffix(".toml"),
)
