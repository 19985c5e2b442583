"""Record the real Larq's quantizers, their gradients, and the steps of its Bop.

Larq needs the old Keras, so give it an environment of its own. From the root of a checkout:

    pip install larq==0.14.0 tensorflow tf-keras safetensors
    python conformance/recording/quantization.py
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from runpy import run_path
from typing import Any

import numpy as np

# These two files are loaded by path, since importing their package needs pytest and the rest.
_SUITE = Path(__file__).resolve().parents[1]
save = run_path(str(_SUITE / "vectors/__init__.py"))["save"]
table = run_path(str(_SUITE / "cases/quantizers.py"))

EDGES = [0.0, 0.05, 0.5, 1.0, 1.5, 20.0]  # where some value or slope jumps, or a cosh overflows


def make_inputs() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    values = np.concatenate([EDGES, np.negative(EDGES), rng.normal(size=48)])
    inputs = {
        "x": rng.permutation(values).reshape(3, 4, 5),
        "cotangent": rng.normal(size=(3, 4, 5)),
        "weights": rng.normal(size=32),
        "gradients": rng.normal(size=(12, 32)),
    }
    return {name: array.astype(np.float32) for name, array in inputs.items()}


def value_and_gradient(tf: Any, f: Callable[[Any], Any], inputs: dict[str, Any]) -> Any:
    x = tf.Variable(inputs["x"])
    with tf.GradientTape() as tape:
        y = f(x.value())
        total = tf.reduce_sum(y * inputs["cotangent"])
    return np.stack([y, tape.gradient(total, x)])


def descend(tf: Any, optimizer: Any, inputs: dict[str, Any]) -> Any:
    w, steps = tf.Variable(inputs["weights"]), []
    for gradient in inputs["gradients"]:
        optimizer.apply_gradients([(tf.constant(gradient), w)])
        steps.append([w.numpy(), optimizer.get_slot(w, "m").numpy()])
    return np.array(steps)


def main() -> None:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    try:
        tf, larq = import_module("tensorflow"), import_module("larq")
    except ModuleNotFoundError as error:
        sys.exit(f"Recording needs {error.name}: pip install larq tensorflow tf-keras")
    inputs, label = make_inputs(), table["label"]
    arrays = dict(inputs)
    for name, arguments in table["QUANTIZERS"]:
        quantizer = getattr(larq.quantizers, name)(**arguments)
        arrays[label(name, arguments)] = value_and_gradient(tf, quantizer, inputs)
    for name in table["FUNCTIONS"]:
        home = larq.math if hasattr(larq.math, name) else larq.activations
        arrays[name] = value_and_gradient(tf, getattr(home, name), inputs)
    for name, arguments in table["BOPS"]:
        arrays[label(name, arguments)] = descend(tf, larq.optimizers.Bop(**arguments), inputs)
    made_with = {"larq": version("larq"), "tensorflow": tf.__version__}
    save("quantization", arrays, made_with)
    print(f"Recorded {len(arrays) - len(inputs)} quantizers and optimizers with {made_with}")


if __name__ == "__main__":
    main()
