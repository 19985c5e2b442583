"""Record the steps that the real Optax takes with the optimizers in `cases/optimizers.py`.

They are recorded in float64, so that they can judge a run in either precision.

Usage: python -m refnn.conformance.recording.optimizers
"""

import sys
from importlib import import_module
from importlib.metadata import version

from refnn.conformance import vectors
from refnn.conformance.cases import optimizers


def main() -> None:
    try:
        jax, optax = import_module("jax"), import_module("optax")
    except ModuleNotFoundError as error:
        sys.exit(f"Recording needs {error.name}: pip install jax optax")
    with jax.enable_x64():
        arrays = {
            name: optimizers.run(jax.numpy, optax, make(optax))
            for group in optimizers.OPTIMIZERS.values()
            for name, make in group.items()
        }
    made_with = {name: version(name) for name in ("jax", "optax")}
    vectors.save("optimizers", arrays, made_with)
    print(f"Recorded {len(arrays)} optimizers with {made_with}")


if __name__ == "__main__":
    main()
