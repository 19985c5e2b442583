"""Initializers, against the draws of the key that they take."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within, ulps

KEYLESS = ["Constant", "Identity"]
RANDOM = ["RandomNormal", "RandomUniform", "TruncatedNormal", "UniformScaling", "VarianceScaling"]
EVERY = [*KEYLESS, *RANDOM, "Orthogonal"]


@pytest.fixture
def make(hk, jax):
    """Run an initializer as the first thing in a context."""

    def make(init, shape, dtype="float32"):
        return hk.transform(lambda: init(shape, dtype)).apply({}, jax.random.PRNGKey(42))

    return make


@pytest.fixture
def key(jax):
    """The key that `make` offers."""
    return jax.random.split(jax.random.PRNGKey(42))[1]


def assert_affine(actual, z, stddev, mean=0.0):
    """Four roundings: of the two coefficients, the product and the sum."""
    product = stddev * np.asarray(z, np.float64)
    assert_within(actual, mean + product, ulps(abs(mean) + np.abs(product), np.float32, 4))


@clause("INIT-1")
@pytest.mark.parametrize("shape", [(3, 2), (0, 2)], ids=["full", "empty"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in EVERY]
    + [(name, dtype) for name in KEYLESS + RANDOM for dtype in ("float16", "bfloat16")],
)
def test_shape_and_dtype_are_those_asked_for(hk, jnp, make, name, dtype, shape):
    value = make(getattr(hk.initializers, name)(np.array(0.5)), shape, getattr(jnp, dtype))
    assert (value.shape, value.dtype.name) == (shape, dtype)


@clause("INIT-2")
@pytest.mark.parametrize("name", EVERY)
def test_keys_taken(hk, jax, make, name):
    def init_then_draw(shape, dtype):
        getattr(hk.initializers, name)(0.0)(shape, dtype)
        return hk.next_rng_key()

    first, second = [64467757, 2916123636], [1705926158, 899080142]
    assert make(init_then_draw, [2, 2]).tolist() == (first if name in KEYLESS else second)


@clause("INIT-2")
@pytest.mark.parametrize("name", EVERY)
def test_only_random_initializers_need_a_context(hk, name):
    init = getattr(hk.initializers, name)(1.0)
    if name in KEYLESS:
        assert init([1, 1], "float32").tolist() == [[1.0]]
    else:
        with pytest.raises(ValueError):
            init([1, 1], "float32")


@clause("INIT-3")
def test_constant_is_cast_and_broadcast(hk):
    constant = hk.initializers.Constant
    assert_identical(constant([1, 2])([2, 2], "float16"), np.float16([[1, 2], [1, 2]]))
    assert_identical(constant(2.7)([], "int32"), np.int32(2))
    with pytest.raises(ValueError):
        constant([1, 2])([3], "float32")


@clause("INIT-4")
@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (2, 4, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_identity(hk, shape, dtype):
    expected = np.broadcast_to(2.5 * np.eye(*shape[-2:]), shape).astype(dtype)
    assert_identical(hk.initializers.Identity(2.5)(shape, dtype), expected)


@clause("INIT-4", "INIT-9")
@pytest.mark.parametrize("name", ["Identity", "Orthogonal"])
def test_a_matrix_needs_two_axes(hk, make, name):
    with pytest.raises(ValueError):
        make(getattr(hk.initializers, name)(), [3])


@clause("INIT-5")
def test_random_normal(hk, jax, make, key):
    z = jax.random.normal(key, [50])
    assert_identical(make(hk.initializers.RandomNormal(), [50]), z)
    assert_affine(make(hk.initializers.RandomNormal(0.3, 2.0), [50]), z, 0.3, 2.0)


@clause("INIT-5")
def test_truncated_normal(hk, jax, make, key):
    z = jax.random.truncated_normal(key, -2.0, 2.0, [50])
    assert_identical(make(hk.initializers.TruncatedNormal(), [50]), z)
    z = jax.random.truncated_normal(key, -1.0, 3.0, [50])
    assert_affine(make(hk.initializers.TruncatedNormal(0.3, 2.0, -1.0, 3.0), [50]), z, 0.3, 2.0)


@clause("INIT-5")
@pytest.mark.parametrize("limits", [(), (-0.3, 2.0)], ids=str)
def test_random_uniform(hk, jax, make, key, limits):
    expected = jax.random.uniform(key, [50], "float32", *limits)
    assert_identical(make(hk.initializers.RandomUniform(*limits), [50]), expected)


@clause("INIT-6")
@pytest.mark.parametrize(("shape", "n"), [((), 1), ((7,), 1), ((2, 3, 5), 6)], ids=str)
def test_uniform_scaling(hk, jax, make, key, shape, n):
    limit = 0.5 * math.sqrt(3 / n)
    expected = jax.random.uniform(key, shape, "float32", -limit, limit)
    assert_identical(make(hk.initializers.UniformScaling(0.5), shape), expected)


@clause("INIT-7")
def test_variance_scaling_distributions(hk, jax, make, key):
    scaling, shape, stddev = hk.initializers.VarianceScaling, (8, 5), math.sqrt(2 / 8)
    z = jax.random.truncated_normal(key, -2.0, 2.0, shape)
    assert_affine(make(scaling(2.0), shape), z, stddev / scipy.stats.truncnorm(-2, 2).std())
    z = jax.random.normal(key, shape)
    assert_affine(make(scaling(2.0, distribution="Normal"), shape), z, stddev)
    limit = math.sqrt(3) * stddev
    expected = jax.random.uniform(key, shape, "float32", -limit, limit)
    assert_identical(make(scaling(2.0, distribution="uniform"), shape), expected)


@clause("INIT-7")
@pytest.mark.parametrize("bad", [{"scale": -1}, {"mode": "fan"}, {"distribution": "t"}], ids=str)
def test_variance_scaling_checks_its_arguments_at_once(hk, bad):
    with pytest.raises(ValueError):
        hk.initializers.VarianceScaling(**bad)


@clause("INIT-8")
@pytest.mark.parametrize(
    ("shape", "axes", "fan_in", "fan_out"),
    [
        ((), None, 1, 1),
        ((7,), None, 7, 7),
        ((2, 3), None, 2, 3),
        ((2, 3), [1], 2, 3),
        ((2, 3, 5, 7), None, 30, 42),
        ((2, 3, 5, 7), [0, 2], 10, 21),
        # The id has Haiku's fan-out, which counts the negative axis too.
        pytest.param((2, 3, 5, 7), [0, -1], 14, 15, id="(2, 3, 5, 7)-[0, -1]-14-105"),
    ],
    ids=str,
)
def test_fans(hk, jax, make, key, shape, axes, fan_in, fan_out):
    z = jax.random.normal(key, shape)
    for mode, fan in dict(fan_in=fan_in, fan_out=fan_out, fan_avg=(fan_in + fan_out) / 2).items():
        init = hk.initializers.VarianceScaling(1.0, mode, "normal", axes)
        assert_affine(make(init, shape), z, fan**-0.5)


def assert_gram_schmidt_of(actual, drawn, stored_as):
    """QR's error grows with the matrix's size and condition number."""
    drawn = np.asarray(drawn).astype(np.float64)
    q, r = scipy.linalg.qr(drawn, mode="economic")
    bound = len(drawn) * np.linalg.cond(drawn) * 2.0**-23 + ulps(q, stored_as, 1)
    assert_within(actual, q * np.sign(np.diag(r)), bound)


@clause("INIT-9")
@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 4), -1), ((3, 5), -1), ((2, 3, 5), -1), ((2, 7, 3), 1)], ids=str
)
def test_orthogonal(hk, jax, make, key, shape, axis):
    value = np.asarray(make(hk.initializers.Orthogonal(2.0, axis), shape))
    matrix = np.moveaxis(value, axis, 0).reshape(shape[axis], -1)
    tall = matrix.T if matrix.shape[0] < matrix.shape[1] else matrix
    assert_gram_schmidt_of(tall / 2, jax.random.normal(key, tall.shape), np.float32)


@clause("INIT-10")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_orthogonal_in_16_bits(hk, jax, jnp, make, key, dtype):
    value = make(hk.initializers.Orthogonal(axis=0), [6, 3], getattr(jnp, dtype))
    assert value.dtype.name == dtype
    assert_gram_schmidt_of(value, jax.random.normal(key, [6, 3], value.dtype), value.dtype)
