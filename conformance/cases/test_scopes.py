import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refnn.conformance.clauses import clause


def bits(jnp):
    """The width of the default float, which shows whether 64-bit mode is in force."""
    return 8 * jnp.zeros(()).dtype.itemsize


@clause("SCOPE-1")
def test_the_innermost_block_wins(jax, jnp):
    seen = []
    with jax.enable_x64(True):
        with jax.enable_x64(False):
            seen.append(bits(jnp))
        seen.append(bits(jnp))
    assert [*seen, bits(jnp)] == [32, 64, 32]


@clause("SCOPE-2")
def test_an_exception_closes_the_block(jax, jnp):
    with pytest.raises(KeyError), jax.enable_x64(True):
        raise KeyError
    assert bits(jnp) == 32


@clause("SCOPE-2")
@pytest.mark.parametrize("name", ["grad", "jit", "remat"])
def test_an_exception_ends_a_transformation(jax, jnp, name):
    def failing(x):
        raise KeyError

    with pytest.raises(KeyError):
        getattr(jax, name)(failing)(1.0)
    assert np.asarray(jnp.ones(()) + 1) == 2


@clause("SCOPE-3")
def test_a_new_thread_starts_from_the_defaults(jax, jnp):
    with jax.enable_x64(True), ThreadPoolExecutor(1) as pool:
        assert (bits(jnp), pool.submit(bits, jnp).result()) == (64, 32)


@clause("SCOPE-3")
def test_one_thread_traces_while_another_differentiates(jax):
    both_inside = threading.Barrier(2, timeout=30)

    def cube(x):
        both_inside.wait()
        y = x * x * x
        both_inside.wait()
        return y

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(transform(cube), 2.0) for transform in (jax.jit, jax.grad)]
        assert [float(job.result()) for job in jobs] == [8, 12]


@clause("SCOPE-4")
def test_tasks_take_turns_without_seeing_each_other(jax, jnp):
    async def task(wide):
        with jax.enable_x64(wide):
            await asyncio.sleep(0)
            return bits(jnp)

    async def inherit():
        return bits(jnp)

    async def main():
        with jax.enable_x64(True):
            child = asyncio.create_task(inherit())
        return await asyncio.gather(task(True), task(False), child)

    with ThreadPoolExecutor(1) as pool:  # so that a scope which leaks spoils no other case
        assert pool.submit(asyncio.run, main()).result() == [64, 32, 64]
