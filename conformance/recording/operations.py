"""Records what JAX and Optax give for the operations' samples, and for their gradients.

JAX computes in float64 on the samples' float32 values, so that only the last rounding counts.
That takes minutes for all of them: name operations on the command line to record only those anew.
"""

import sys
from collections.abc import Sequence
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np

from refnn.conformance import vectors
from refnn.conformance.operations import recorded
from refnn.conformance.operations.entries import ENTRIES
from refnn.conformance.operations.entry import Function, JaxArray
from refnn.conformance.operations.makers import Data, ordinary
from refnn.conformance.operations.samples import Sample
from refnn.core.dtypes import is_float


@np.errstate(over="ignore")
def _record(function: Function, sample: Sample, with_gradient: bool) -> dict[str, list[Data]]:
    name = sample.op.name
    floats = [i for i, x in enumerate(sample.args) if is_float(x.dtype)]
    wide = np.float32 if ENTRIES[name].bound.in_format else np.float64

    def run(*values: JaxArray) -> list[JaxArray]:
        replaced = dict(zip(floats, values, strict=True))
        args = [jnp.asarray(replaced.get(i, x)) for i, x in enumerate(sample.args)]
        return list(jax.tree.leaves(function(*args, **sample.params)))

    values = [sample.args[i].astype(wide) for i in floats]
    found = {"x": list(sample.args), "y": run(*values)}
    first = found["y"][0]
    if with_gradient and floats and first.dtype == np.float64:
        dtype = sample.params.get("dtype", np.dtype(np.float32))
        cotangent = ordinary(first.shape)(np.random.default_rng(0), dtype)
        _, backward = jax.vjp(lambda *xs: run(*xs)[0], *values)
        gradients = [np.asarray(g) for g in backward(cotangent.astype(wide))]
        if name in ("scatter_max", "scatter_min"):  # JAX's rule leaves 4e-16 where 0 is meant
            gradients = [g.round(12) for g in gradients]
        found |= {"dy": [cotangent], "dx": [g.astype(np.float32) for g in gradients]}
    if "dtype" not in sample.params:
        found["y"] = [
            y.astype(np.float32) if is_float(y.dtype) else y for y in map(np.array, found["y"])
        ]
    return found


def main(names: Sequence[str] = ()) -> None:
    old = vectors.load("operations") if names else {}
    arrays = {key: x for key, x in old.items() if key.partition("/")[0] not in names}
    with jax.enable_x64():
        for name in names or [name for name, entry in ENTRIES.items() if entry.jax]:
            if (function := ENTRIES[name].jax) is None:
                raise SystemExit(f"The entry of {name} has no `jax`. Name JAX's equivalent there.")
            for key, sample in recorded.chosen(name):
                wanted = "ordinary" in key or ENTRIES[name].gradient_at_edges
                found = _record(function, sample, wanted and recorded.differentiable(name))
                arrays |= {f"{key}/{k}{i}": x for k, xs in found.items() for i, x in enumerate(xs)}
    vectors.save("operations", arrays, {name: version(name) for name in ("jax", "optax")})


if __name__ == "__main__":
    main(sys.argv[1:])
