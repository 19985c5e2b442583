"""Record what the real Haiku and Optax make of the models in `cases/models.py`.

Usage: python -m refnn.conformance.recording.models [NAME]...
"""

import sys
from importlib import import_module
from importlib.metadata import version

import numpy as np

from refnn.conformance import vectors
from refnn.conformance.cases.models import MODELS, SEED, Framework, Model, Nest, Training, flatten


def record(model: Model, framework: Framework) -> Nest:
    """Train `model` eagerly on one random batch, and return all that was seen on the way."""
    training, rng = Training(model, framework), np.random.default_rng(SEED)
    x = model.make_input(rng)
    *rows, classes = training.evaluate(training.init(training.key(0), x), x).shape
    batch = {"x": x, "labels": rng.integers(classes, size=rows, dtype=np.int32)}
    history = list(training.run(batch))
    steps = {f"step_{number}": step for number, step in enumerate(history)}
    return {"batch": batch, **steps, "evaluation": training.evaluate(history[-1], x)}


def main(names: list[str]) -> None:
    """Record the models of those names, or all of them."""
    if unknown := sorted(set(names) - set(MODELS)):
        sys.exit(f"There is no model {unknown[0]!r}. The models are: {', '.join(MODELS)}.")
    try:
        framework = Framework(*map(import_module, ["haiku", "jax", "jax.numpy", "optax"]))
    except ModuleNotFoundError as error:
        sys.exit(f"Recording needs {error.name}: pip install jax dm-haiku optax")
    made_with = {name: version(name) for name in ("dm-haiku", "jax", "optax")}
    for name in names or MODELS:
        arrays = flatten(record(MODELS[name], framework))
        vectors.save(f"model_{name}", arrays, made_with)
        print(f"Recorded {len(arrays)} arrays of {name} with {made_with}")


if __name__ == "__main__":
    main(sys.argv[1:])
