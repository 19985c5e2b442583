"""Record what the real JAX makes of the draws in `cases/draws.py`.

Usage: python -m refnn.conformance.recording.draws
"""

import sys
from importlib import import_module
from importlib.metadata import version

from refnn.conformance import vectors
from refnn.conformance.cases import draws


def main() -> None:
    try:
        jax = import_module("jax")
    except ModuleNotFoundError as error:
        sys.exit(f"Recording needs {error.name}: pip install jax")
    groups = [*draws.EXACT.values(), *draws.CLOSE.values(), draws.FROM_FLOAT32]
    arrays = {name: draws.run(jax, name, draw) for group in groups for name, draw in group.items()}
    made_with = {"jax": version("jax")}
    vectors.save("draws", arrays, made_with)
    print(f"Recorded {len(arrays)} draws with {made_with}")


if __name__ == "__main__":
    main()
