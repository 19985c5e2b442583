"""A packed 4096x4096 binary layer against the float32 one, under `jit` and on one thread."""

import sys
from functools import partial

from measure import Row, fresh_processes, report, taking_turns

import refnn
from refnn import quant

WIDTH = 4096
SPEEDUPS = {1: 5, 16: 1.5, 256: 1}  # the least, for each batch size


@refnn.without_apply_rng
@refnn.transform
def dense(x: refnn.Array) -> refnn.Array:
    return refnn.Linear(WIDTH, name="layer")(x)


@refnn.without_apply_rng
@refnn.transform
def binary(x: refnn.Array) -> refnn.Array:
    signs = {"input_quantizer": "ste_sign", "kernel_quantizer": "ste_sign"}
    return quant.QuantLinear(WIDTH, name="layer", **signs)(x)


def race() -> list[Row]:
    """The binary layer's time includes quantizing its inputs."""
    inputs = refnn.random.normal(refnn.random.PRNGKey(0), (max(SPEEDUPS), WIDTH))
    params = dense.init(1, inputs[:1])
    packed = quant.pack(binary.apply, params, inputs[:1])
    rows = []
    for batch, speedup in SPEEDUPS.items():
        x = inputs[:batch]
        floats, bits = taking_turns(
            partial(refnn.jit(dense.apply), params, x),
            partial(refnn.jit(binary.apply), packed, x),
        )
        rows.append(Row(f"batch {batch}, packed against float32", "ms", floats, bits, 1 / speedup))
    return rows


if __name__ == "__main__":
    with fresh_processes() as pool:
        sys.exit(report(pool.apply(race)))
