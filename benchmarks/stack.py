"""What Chunk and reversible layers save in memory, and what combinators cost under `jit`."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from measure import Row, megabytes, report, taking_turns

import refnn
from refnn import stack as tl

KEY = refnn.random.PRNGKey(0)
MODES: dict[str, Callable[[Any], Any]] = {"eager": lambda f: f, "jit": refnn.jit}


def gradient_memory(layer: tl.Layer, inputs: Any, mode: str) -> float:
    """The peak, less the gradient itself, which any method must hold."""
    weights, state = layer.init(tl.signature(inputs), KEY)

    def loss(weights: Any, inputs: Any) -> Any:
        outputs = refnn.tree.leaves(layer.pure_fn(inputs, weights, state, KEY)[0])
        return sum((y * y).mean() for y in outputs)

    gradient = MODES[mode](refnn.grad(loss))
    return (
        megabytes(lambda: gradient(weights, inputs))
        - refnn.data_structures.tree_bytes(weights) / 1e6
    )


def chunk_rows() -> Iterator[Row]:
    x = refnn.random.normal(KEY, (8192, 32))
    block = tl.Serial(tl.Dense(2048), tl.Relu(), tl.Dense(32))
    for mode in MODES:
        whole, chunked = (gradient_memory(f, x, mode) for f in (block, tl.Chunk(block, 512)))
        yield Row(f"Chunk of 1/16 against the whole batch, {mode}", "MB", whole, chunked, 1 / 8)


def reversible_rows() -> Iterator[Row]:
    def halves(blocks: int) -> Iterator[Any]:
        for _ in range(2 * blocks):
            yield tl.ReversibleHalfResidual(tl.Dense(128), tl.Tanh(), tl.Dense(32))
            yield tl.ReversibleSwap()

    inputs = tuple(refnn.random.normal(KEY, (2, 32768, 32)))
    for mode in MODES:
        few, many = (
            gradient_memory(tl.ReversibleSerial(*halves(n)), inputs, mode) for n in (4, 40)
        )
        yield Row(f"40 reversible blocks against 4, {mode}", "MB", few, many, 1.2)


def mlp_rows() -> Iterator[Row]:
    x = refnn.random.normal(KEY, (128, 784))
    layer = tl.Serial(tl.Dense(512), tl.Relu(), tl.Dense(512), tl.Relu(), tl.Dense(10))
    weights, state = layer.init(tl.signature(x), KEY)
    modules = refnn.transform(lambda x: refnn.nets.MLP([512, 512, 10])(x))
    models = [
        (lambda params, x: modules.apply(params, None, x), modules.init(KEY, x)),
        (lambda weights, x: layer.pure_fn(x, weights, state, KEY)[0], weights),
    ]

    def gradient(function: Any) -> Any:
        return refnn.grad(lambda *args: (function(*args) ** 2).mean())

    for what, transform in [("forward", lambda f: f), ("gradient", gradient)]:
        runs = [partial(refnn.jit(transform(f)), parameters, x) for f, parameters in models]
        of_modules, of_layers = taking_turns(*runs)
        yield Row(f"A Serial MLP against modules, jitted {what}", "ms", of_modules, of_layers, 1.05)


if __name__ == "__main__":
    sys.exit(report([*chunk_rows(), *reversible_rows(), *mlp_rows()]))
