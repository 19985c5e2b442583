"""Lowering, and the cpu backend's plans for memory."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refnn
from refnn import numpy as jnp
from refnn.backends.cpu import CpuBackend

# Each takes two square integer-valued matrices. Views and fresh values mix, to provoke aliasing.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b.T,
    lambda a, b: jnp.maximum(a, b[::-1]),
    lambda a, b: jnp.sign(a) @ jnp.sign(b),
    lambda a, b: a.T,
    lambda a, b: a.T.reshape(-1).reshape(a.shape),
    lambda a, b: jnp.broadcast_to(a[0], a.shape),
    lambda a, b: jnp.sign(a).sum(0) + b,
    lambda a, b: jnp.where(a < b, -a, b),
    lambda a, b: jnp.concatenate([a[1:], b[:1]]),
    lambda a, b: refnn.nn.relu(a),
    lambda a, b: refnn.grad(lambda x: (refnn.nn.relu(x)[1:] * b[1:]).sum())(a),
    lambda a, b: refnn.remat(jnp.negative)(a),
    lambda a, b: jnp.ones_like(a) * 2,
    lambda a, b: jnp.broadcast_to(a[b[0].argmax()], a.shape),
]
picks = st.integers(0, 99)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), min_size=1, max_size=14),
    st.lists(picks, min_size=1, max_size=3),
    st.sampled_from([3, 130]),
)
def test_random_programs_are_the_same_compiled(steps, outputs, size):
    def program(*values):
        for step, i, j in steps:
            values = (step(values[i % len(values)], values[j % len(values)]), *values)
        return [values[0], *(values[i % len(values)] for i in outputs)]

    calls = np.random.default_rng(0).integers(-3, 4, (3, 2, size, size)).astype(np.float32)
    with refnn.use_backend("cpu"):
        compiled = refnn.jit(program)
        results = [compiled(*args) for args in calls]
    with refnn.use_backend("reference"):
        for args, result in zip(calls, results):
            np.testing.assert_array_equal(result, program(*map(jnp.asarray, args)))


class Recording(CpuBackend):
    def compile(self, listing):
        self.ops = [step.op for step in listing.steps]
        return super().compile(listing)


def test_unused_repeated_and_constant_work_is_removed():
    def f(x):
        jnp.exp(x)
        return jnp.sin(x) * jnp.sin(x) + jnp.cos(jnp.zeros(3))

    with refnn.use_backend(backend := Recording()):
        assert refnn.jit(f)(jnp.zeros(3)).tolist() == [1, 1, 1]
    assert backend.ops == ["sin", "multiply", "add"]


def test_a_replaced_kernel_is_used_and_may_return_its_argument():
    class Lazy(CpuBackend):
        def kernel(self, op):
            return (lambda x: x) if op == "abs" else super().kernel(op)

    with refnn.use_backend(Lazy()):
        f = refnn.jit(lambda x: jnp.abs(x - 5))
        assert [y.tolist() for y in (f(jnp.ones(1)), f(jnp.zeros(1)))] == [[-4], [-5]]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_steady_step_allocates_no_large_array(dtype):
    with refnn.use_backend("cpu"):
        step = refnn.jit(lambda w: w - 0.1 * refnn.grad(lambda w: jnp.tanh(w @ w).mean())(w))
        w = step(step(step(jnp.eye(300, dtype=dtype))))
        tracemalloc.start()
        for _ in range(5):
            w = step(w)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < w.nbytes / 4


@pytest.mark.parametrize("wrap", [lambda f: f, refnn.jit], ids=["eager", "jit"])
def test_a_small_part_does_not_keep_the_whole_alive(wrap):
    with refnn.use_backend("cpu"):
        x, corners = jnp.eye(300), wrap(lambda x: ((x + 1)[0, :2], (x + 2)[x[0].argmax()]))
        corners(x)
        tracemalloc.start()
        kept = [corners(x) for _ in range(20)]
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert kept[0][0].tolist() == [2, 1]
    assert held < x.nbytes
