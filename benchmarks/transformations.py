"""What loops, compiling, `remat` and `vmap` cost."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from measure import Row, Run, megabytes, milliseconds, report, taking_turns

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


def growth_rows() -> Iterator[Row]:
    def step(y: Any) -> Any:
        return jnp.tanh(y) * 1.01 + 0.1

    def unrolled(n: int) -> Any:
        def deep(x: Any) -> Any:
            for _ in range(n):
                x = step(x)
            return x.sum()

        return refnn.jit(refnn.grad(deep))(jnp.ones(8))

    def while_loop(x: Any, n: Any) -> Any:
        return refnn.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, step(s[1])), (0, x))[1]

    def fori_loop(x: Any, n: Any) -> Any:
        return refnn.fori_loop(0, n, lambda _, y: step(y), x)

    def looped(loop: Any) -> Callable[[int], Any]:
        return lambda n: refnn.jit(refnn.grad(lambda x, n: loop(x, n).sum()))(jnp.ones(8), n)

    def by_rows(n: int) -> Any:
        return refnn.grad(lambda x: sum(row.sum() for row in x))(jnp.ones((n, 256)))

    def branches(n: int) -> Any:
        return refnn.jit(refnn.vmap(branch))(jnp.linspace(-1, 1, 100 * n))

    # Each run makes a new function, so it traces and compiles.
    for what, run in [
        ("jit(grad) of unrolled steps", unrolled),
        ("jit(grad) of a while_loop", looped(while_loop)),
        ("jit(grad) of a fori_loop with a traced bound", looped(fori_loop)),
        ("grad of reading row by row", by_rows),
        ("jit(vmap) of cond, on 100 times the rows", branches),
    ]:
        short, long = taking_turns(partial(run, 500), partial(run, 5_000), turns=1)
        yield Row(f"{what}, 5,000 against 500: time", "ms", short, long, 15)


def branch(x: Any) -> Any:
    return refnn.cond(x > 0, jnp.sin, jnp.cos, x)


def batched_control_rows() -> Iterator[Row]:
    def selected(x: Any) -> Any:
        return jnp.where(x > 0, jnp.sin(x), jnp.cos(x))

    def halving(x: Any) -> Any:  # up to three steps
        return refnn.while_loop(lambda y: abs(y) > 0.125, lambda y: y / 2, x)

    xs = refnn.random.uniform(refnn.random.PRNGKey(0), [4096], minval=-1)
    for what, f, limit in [("cond", branch, 5), ("a three-step while_loop", halving, 30)]:
        times = taking_turns(*(partial(refnn.jit(refnn.vmap(g)), xs) for g in (selected, f)))
        yield Row(f"vmap of {what} against where, 4,096 rows: time", "ms", *times, limit)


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


ROWS = scan_rows, growth_rows, batched_control_rows, remat_rows, vmap_rows

if __name__ == "__main__":
    sys.exit(report([row for rows in ROWS for row in rows()]))
