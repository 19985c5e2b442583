"""Record what the real Larq makes of the layers in `cases/larq_layers.py`.

Usage: TF_USE_LEGACY_KERAS=1 python -m refnn.conformance.recording.larq_layers
"""

import sys
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np

from refnn.conformance import vectors
from refnn.conformance.cases.larq_layers import LAYERS, Layer

IN_KERAS = {"stride": "strides", "rate": "dilation_rate"}


def _build(larq: Any, layer: Layer) -> Any:
    options = {IN_KERAS.get(name, name): value for name, value in layer.options.items()}
    if layer.kind == "QuantLinear":
        return larq.layers.QuantDense(*layer.sizes, **options)
    count, window = layer.sizes
    if layer.kind == "QuantDepthwiseConv2D":
        options |= {"depth_multiplier": count}
        options["depthwise_quantizer"] = options.pop("kernel_quantizer")
    else:
        options |= {"filters": count}
    return getattr(larq.layers, layer.kind)(kernel_size=window, padding="same", **options)


def _our_kernel(kind: str, w: Any) -> Any:
    if kind == "QuantDepthwiseConv2D":
        return w.reshape(*w.shape[:2], 1, -1)
    return w[::-1, ::-1] if kind == "QuantConv2DTranspose" else w


def _record(tf: Any, larq: Any, layer: Layer) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def draw(shape: Any) -> Any:
        return rng.uniform(-1.3, 1.3, shape).astype(np.float32)  # some lie beyond the clipping

    built, x = _build(larq, layer), tf.constant(draw(layer.input_shape))
    built(x)
    w, b = (draw(variable.shape) for variable in built.weights)
    built.set_weights([w, b])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = built(x)
    dy = draw(y.shape)
    dx, dw, db = map(np.asarray, tape.gradient(y, [x, *built.weights], tf.constant(dy)))
    w, dw = _our_kernel(layer.kind, w), _our_kernel(layer.kind, dw)
    return {"x": x, "w": w, "b": b, "y": y, "dy": dy, "dx": dx, "dw": dw, "db": db}


def main() -> None:
    try:
        tf, larq = import_module("tensorflow"), import_module("larq")
    except ModuleNotFoundError as error:
        sys.exit(f"Recording needs {error.name}: pip install tensorflow tf-keras larq")
    arrays = {
        f"{name}/{key}": value
        for name, layer in LAYERS.items()
        for key, value in _record(tf, larq, layer).items()
    }
    made_with = {"larq": version("larq"), "tensorflow": tf.__version__}
    vectors.save("larq_layers", arrays, made_with)
    print(f"Recorded {len(LAYERS)} layers with {made_with}")


if __name__ == "__main__":
    main()
