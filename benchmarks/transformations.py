"""What `scan`, `remat` and `vmap` cost."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from measure import Row, Run, megabytes, milliseconds, report

import refnn
from refnn import numpy as jnp


def scan_rows() -> Iterator[Row]:
    def loss(w: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            h = jnp.tanh(h @ w + x)
            return h, h

        return refnn.scan(step, jnp.zeros((8, 32)), xs)[1].mean()

    def cost(measure: Callable[[Run], float], transform: Callable[[Any], Any], steps: int) -> float:
        function, args = transform(loss), (jnp.eye(32) / 2, jnp.ones((steps, 8, 32)))
        return measure(lambda: function(*args))

    def gradient(f: Any) -> Any:
        return refnn.jit(refnn.grad(f))

    for what, unit, measure, transform, limit in [
        ("time", "ms", milliseconds, refnn.jit, 12),
        ("memory", "MB", megabytes, refnn.jit, 12),
        ("time of the gradient", "ms", milliseconds, gradient, 12),
        ("memory of the gradient", "MB", megabytes, gradient, 12),
        (
            "tracing the gradient",
            "ms",
            milliseconds,
            lambda f: refnn.make_program(refnn.grad(f)),
            1.2,
        ),
    ]:
        short, long = (cost(measure, transform, steps) for steps in (1_000, 10_000))
        yield Row(f"scan, 10,000 steps against 1,000: {what}", unit, short, long, limit)


def remat_rows() -> Iterator[Row]:
    def block(x: Any) -> Any:
        h = refnn.Linear(512)(refnn.LayerNorm(-1, True, True)(x))
        return x + refnn.Linear(128)(refnn.nn.gelu(h))

    def peak(wrap: Callable[[Any], Any], run: Callable[[Any], Any]) -> float:
        def loss(x: Any) -> Any:
            for _ in range(20):
                x = wrap(block)(x)
            return x.mean()

        model, x = refnn.transform(loss), jnp.sin(jnp.arange(4096 * 128)).reshape(4096, 128)
        params = model.init(0, x[:1])
        return megabytes(lambda: run(refnn.grad(model.apply))(params, None, x))

    for mode, run in [("eager", lambda f: f), ("jit", refnn.jit)]:
        plain, rematerialized = peak(lambda f: f, run), peak(refnn.remat, run)
        yield Row(
            f"remat on 20 blocks against none, {mode}: memory", "MB", plain, rematerialized, 1 / 3
        )


def vmap_rows() -> Iterator[Row]:
    model = refnn.without_apply_rng(refnn.transform(lambda x: refnn.Linear(512)(x)))

    def cost(apply: Any, batch: int) -> float:
        x = jnp.sin(jnp.arange(batch * 512)).reshape(batch, 512)
        params, compiled = model.init(0, x), refnn.jit(apply)
        return milliseconds(lambda: compiled(params, x))

    for batch in (8, 256):
        batched, mapped = cost(model.apply, batch), cost(refnn.vmap(model.apply, (None, 0)), batch)
        yield Row(f"vmap of a Linear against a batch of {batch}: time", "ms", batched, mapped, 2)


if __name__ == "__main__":
    sys.exit(report([*scan_rows(), *remat_rows(), *vmap_rows()]))
