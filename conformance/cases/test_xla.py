"""Cases for spec/xla.md."""

import numpy as np
import pytest
from scipy import special

from refnn.conformance.cases import lax_calls
from refnn.conformance.cases.lax_calls import STARTS, X, assert_recorded, each_call
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within


@each_call(lax_calls.ALONE)
def test_results_and_gradients_are_jaxs(jax, name, call):
    assert_recorded(name, lax_calls.run(jax, call, None))
    assert_recorded(name, lax_calls.run(jax, call, None, jax.jit))


MISTAKES = {
    "concatenate": ("XLA-1", lambda lax: lax.concatenate([X, X.astype(np.int32)], 0)),
    "broadcast_in_dim": ("XLA-1", lambda lax: lax.broadcast_in_dim(X, (4, 3, 4), (0, 1))),
    "slice": ("XLA-3", lambda lax: lax.slice(X, (0, 0, 0), (5, 1, 1))),
    "sizes": ("XLA-4", lambda lax: lax.dot_general(X, X, (((0,), (1,)), ((), ())))),
    "axes": ("XLA-4", lambda lax: lax.dot_general(X, X, (((0,), (0,)), ((0,), (0,))))),
    "window": ("XLA-7", lambda lax: lax.reduce_window(X, 0.0, lax.add, (2, 2), (1, 1))),
    "starts": (
        "XLA-9",
        lambda lax: lax.gather(
            X, STARTS, lax.GatherDimensionNumbers((1, 2), (0,), (0,)), (1, 3, 4)
        ),
    ),
}


@pytest.mark.parametrize(
    "call", [pytest.param(call, id=name, marks=clause(id)) for name, (id, call) in MISTAKES.items()]
)
def test_what_does_not_fit_raises(jax, call):
    with pytest.raises(TypeError):
        call(jax.lax)


@clause("XLA-1")
def test_shapes_broadcast(jax):
    assert jax.lax.broadcast_shapes((2, 1), (3,), ()) == (2, 3)


@clause("XLA-4")
def test_einsum_takes_another_product(jax, jnp):
    def doubled(*args, **options):
        return 2 * jax.lax.dot_general(*args, **options)

    found = jnp.einsum("bij,kib->jbk", X, X, _dot_general=doubled)
    assert found.tolist() == (2 * np.einsum("bij,kib->jbk", X, X)).tolist()


@clause("XLA-5")
def test_cumlogsumexp_does_not_overflow(jax):
    x = np.float32([100, 99, 101, -np.inf, 300])
    expected = np.array([special.logsumexp(x[: i + 1].astype(float)) for i in range(5)])
    # Each of at most three levels rounds a sum and a logarithm.
    assert_within(jax.lax.cumlogsumexp(x), expected, 6 * np.finfo(np.float32).eps * expected)


@clause("XLA-5")
def test_a_scan_needs_one_length(jax, jnp):
    with pytest.raises(ValueError):
        jax.lax.associative_scan(lambda a, b: a, (jnp.ones(2), jnp.ones(3)))


@clause("XLA-6", "XLA-7")
def test_the_initial_value_counts_once(jax):
    lax, x = jax.lax, np.float32([1, 2, 3])
    assert lax.reduce(x, 10.0, lambda a, b: a + b, [0]) == 16
    assert lax.reduce(x[:0], 10.0, lax.mul, [0]) == 10
    assert lax.reduce_window(x, 2.5, lax.max, [2], [1]).tolist() == [2.5, 3]
    assert lax.reduce_window(x, 10.0, lax.add, [2], [1], "SAME").tolist() == [13, 15, 13]


@clause("XLA-8")
def test_approximate_extremes_are_exact(jax):
    x = np.float32([[3, -1], [7, 5], [-2, 0]])
    assert [y.tolist() for y in jax.lax.approx_max_k(x, 1)] == [[[3], [7], [0]], [[0], [0], [1]]]
    assert jax.lax.approx_min_k(x, 2, 0)[1].tolist() == [[2, 0], [0, 2]]


@clause("XLA-11")
def test_a_window_that_sticks_out_raises(jax):
    lax, numbers = jax.lax, ((1,), (), (0,))
    read = jax.jit(lambda at: lax.gather(X[0, 0], at, lax.GatherDimensionNumbers(*numbers), [2]))
    assert read(np.int32([[2]])).tolist() == [X[0, 0, 2:].tolist()]
    with pytest.raises(IndexError):
        read(np.int32([[3]])).tolist()
    with pytest.raises(IndexError):
        at, numbers = np.int32([[-1]]), lax.ScatterDimensionNumbers(*numbers)
        lax.scatter_add(X[0, 0], at, X[0, :1, :2], numbers).tolist()


@clause("GRAD-30")
def test_linear_transpose_needs_only_types(jax, jnp):
    def linear(x, unused, y):
        return {"sums": jnp.cumsum(x) - y / 2, "last": x[-1]}

    transposed = jax.linear_transpose(linear, jax.ShapeDtypeStruct((3,), jnp.float32), 5.0, 7.0)
    found = transposed({"sums": jnp.array([1.0, 2.0, 4.0]), "last": jnp.float32(10)})
    assert [g.tolist() for g in found] == [[7, 6, 14], 0, -3.5]


@clause("GRAD-30")
def test_only_a_linear_function_has_a_transpose(jax, jnp):
    with pytest.raises(TypeError):
        jax.linear_transpose(jnp.sin, 1.0)(1.0)


@clause("XLA-6")
@pytest.mark.parametrize(
    ("dtype", "ends"), [("float32", [-np.inf, np.inf]), ("int8", [-128, 127]), ("bool", [0, 1])]
)
def test_the_extremes_of_nothing(jax, dtype, ends):
    for reduce, end in zip((jax.lax.reduce_max, jax.lax.reduce_min), ends):
        assert_identical(reduce(np.zeros((2, 0), dtype), (1,)), np.full(2, end, dtype))
