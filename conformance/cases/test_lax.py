"""Cases for spec/lax.md."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical

GRID = np.arange(20, dtype=np.float32).reshape(4, 5)

# A start on the axis of 5, and where a block of 2 then begins.
STARTS = [(1, 1), (4, 3), (99, 3), (-3, 2), (-1, 3), (-99, 0)]


@clause("LAX-1")
def test_select(jax):
    mask, x, y = np.array([True, False]), np.float32([1, 2]), np.float32([3, 4])
    assert_identical(jax.lax.select(mask, x, y), np.float32([1, 4]))
    assert_identical(jax.lax.select(False, x, y), y)
    assert_identical(jax.grad(lambda y: jax.lax.select(mask, x, y).sum())(y), np.float32([0, 1]))
    for args in ((mask, x, 0.0), (mask, x, np.int32(y)), (mask[:1], x, y), (x, x, y)):
        with pytest.raises(TypeError):
            jax.lax.select(*args)


@clause("LAX-2")
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_top_k(jax, dtype):
    x = np.array([[1, 7, -3, 7], [-5, -2, -128, -2]], dtype)
    best, places = np.array([[7, 7, 1], [-2, -2, -5]], dtype), np.int32([[1, 3, 0], [1, 3, 0]])
    for actual, expected in zip(jax.lax.top_k(x, 3), (best, places), strict=True):
        assert_identical(actual, expected)
    assert_identical(jax.jit(lambda x: jax.lax.top_k(x, 3, axis=0)[1])(x.T), places.T)
    for k in (-1, 5):
        with pytest.raises(ValueError):
            jax.lax.top_k(x, k)


@clause("LAX-2")
def test_gradient_of_top_k(jax):
    gradient = jax.grad(lambda x: jax.lax.top_k(x, 2)[0] @ np.float32([10, 1]))
    assert_identical(gradient(np.float32([3, 1, 7, 3])), np.float32([1, 0, 10, 0]))


@clause("LAX-3")
def test_total_order(jax):
    x = np.float32([-np.nan, -np.inf, -0.0, 0.0, np.inf, np.nan])
    assert_identical(jax.lax.top_k(x, 6)[1], np.int32([5, 4, 3, 2, 1, 0]))


@clause("LAX-4")
def test_block_stays_inside(jax):
    def blocks(start):
        return (
            jax.lax.dynamic_slice(GRID, (1, start), (3, 2)),
            jax.lax.dynamic_slice_in_dim(GRID[1:], start, 2, axis=1),
        )

    for start, first in STARTS:
        for block in (*blocks(start), *jax.jit(blocks)(start)):
            assert_identical(block, GRID[1:, first : first + 2])


@clause("LAX-4")
def test_negative_start_that_does_not_wrap(jax):
    def rows(start):
        return jax.lax.dynamic_slice_in_dim(GRID, start, 2, allow_negative_indices=False)

    assert_identical(jax.jit(rows)(-2), GRID[:2])


@clause("LAX-4")
@pytest.mark.parametrize(
    ("starts", "sizes", "error"),
    [((0, 0), (5, 1), TypeError), ((0.0, 1.0), (1, 1), TypeError), ((0,), (1, 1), ValueError)],
)
def test_malformed_block(jax, starts, sizes, error):
    with pytest.raises(error):
        jax.lax.dynamic_slice(GRID, starts, sizes)


@clause("LAX-5")
def test_update_of_a_block(jax):
    write, update = jax.lax.dynamic_update_slice, -GRID[:2, :2]
    for start, first in STARTS:
        expected = GRID.copy()
        expected[1:3, first : first + 2] = update
        assert_identical(write(GRID, update, (1, start)), expected)
        assert_identical(jax.jit(write)(GRID, update, (1, start)), expected)
    with pytest.raises(TypeError):
        write(GRID, np.int32(update), (0, 0))


@clause("LAX-5")
def test_gradient_of_an_update(jax):
    def weighted(x, update):
        return jax.lax.dynamic_update_slice(x, update, (1,)) @ np.float32([1, 2, 3, 4])

    to_x, to_update = jax.grad(weighted, (0, 1))(GRID[0, :4], GRID[0, :2])
    assert_identical(to_x, np.float32([1, 0, 0, 4]))
    assert_identical(to_update, np.float32([2, 3]))


@clause("LAX-6")
def test_broadcasted_iota(jax):
    for axis, expected in enumerate(np.indices((2, 3, 4), np.float16)):
        assert_identical(jax.lax.broadcasted_iota(np.float16, (2, 3, 4), axis), expected)


@clause("LAX-7")
def test_precision(jax, jnp):
    members = list(jax.lax.Precision)
    assert [member.name for member in members] == ["DEFAULT", "HIGH", "HIGHEST"]
    for member in members:
        assert jax.lax.Precision(member.name.lower()) is member
        assert_identical(jnp.dot(GRID, GRID.T, precision=member), GRID @ GRID.T)
    with pytest.raises(ValueError):
        jax.lax.Precision("best")
