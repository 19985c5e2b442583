"""`pad` against a plain loop, and what the window primitives say to arguments that don't fit."""

import numpy as np
import pytest

import refnn
from refnn import numpy as jnp
from refnn import ops
from refnn.conformance.compare import assert_identical
from refnn.core.errors import ShapeError
from refnn.ops.windows import pad


def pad_by_lists(x, widths, value, spacing):
    for axis, ((before, after), step) in enumerate(zip(widths, spacing)):
        line = []  # for each place along the axis, the element that goes there, or -1
        for i in range(x.shape[axis]):
            line += [-1] * (step - 1) * (i > 0) + [i]
        line = [-1] * before + line + [-1] * after
        line = line[max(0, -before) : max(0, len(line) + min(0, after))]
        filler = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value, x.dtype)
        x = np.concatenate([x, filler], axis).take(np.array(line, int), axis)
    return x


def random_paddings(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        rank = rng.choice([0, 1, 1, 1, 2, 2, 3])
        shape = rng.integers(0, 6, rank)
        x = np.arange(1, shape.prod() + 1, dtype=np.float32).reshape(shape)
        yield x, rng.integers(-4, 6, (rank, 2)).tolist(), tuple(rng.integers(1, 4, rank).tolist())


@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", 0), ("float32", -np.inf), ("int8", -7), ("bool", True)]
)
def test_pad_matches_a_loop(dtype, value):
    for x, widths, spacing in random_paddings(400):
        x = (x % 2 if dtype == "bool" else x).astype(dtype)
        padded = pad(jnp.array(x), widths, value, spacing)
        assert_identical(padded, pad_by_lists(x, widths, value, spacing), f"{x, widths, spacing}")


def test_pad_has_gradients_for_its_array_and_its_value():
    for x, widths, spacing in random_paddings(150):
        total = lambda x, value, widths=widths, spacing=spacing: pad(
            x, widths, value, spacing
        ).sum()
        dx, dvalue = refnn.grad(total, (0, 1))(jnp.array(x), jnp.array(0.0))
        expected = pad_by_lists(x, widths, 0, spacing)
        assert_identical(dx, np.isin(x, expected).astype(np.float32))
        assert dvalue == np.count_nonzero(expected == 0)


@pytest.mark.parametrize(
    ("x", "w", "changes", "message"),
    [
        ((1, 5, 2), (2, 2), {}, "of one rank"),
        ((1, 5, 2), (2, 3, 4), {}, "doesn't fit the input"),
        ((1, 5, 4), (2, 2, 3), {"groups": 2}, "multiple of groups"),
        ((1, 5, 2), (2, 2, 4), {"strides": (0,)}, "1 positive sizes"),
        ((1, 5, 2), (2, 2, 4), {"strides": (1, 1)}, "1 positive sizes"),
        ((1, 5, 2), (2, 2, 4), {"dilation": (5,)}, r"spans \(6,\) is larger than its input"),
    ],
)
def test_a_convolution_that_does_not_fit_says_why(x, w, changes, message):
    params = {"strides": (1,), "dilation": (1,), "groups": 1} | changes
    with pytest.raises(ShapeError, match=message):
        ops.conv(jnp.ones(x), jnp.ones(w), **params)


def test_a_cotangent_must_have_the_type_of_the_result():
    with pytest.raises(ShapeError, match="cotangent must be"):
        ops.sum_pool_grad(jnp.ones(3), shape=(5,), window=(2,), strides=(1,))


def test_a_large_image_is_convolved_in_bands():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, s).astype(np.float32) for s in [(2, 203, 101, 8), (5, 5, 8, 3)])

    def run(backend):
        with refnn.use_backend(backend):
            y, backward = refnn.vjp(
                lambda x, w: refnn.ops.conv(x, w, strides=(2, 1), dilation=(1, 1), groups=1), x, w
            )
            return y, *backward(refnn.numpy.sign(y))

    for actual, expected in zip(run("cpu"), run("reference")):
        np.testing.assert_array_equal(actual, expected)
