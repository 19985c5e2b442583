"""Cases for spec/quantization.md: the quantizers' values and slopes."""

import numpy as np
import pytest

from refnn.conformance import vectors
from refnn.conformance.cases.quantizers import FUNCTIONS, QUANTIZERS, label
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within

NAN, INF = np.nan, np.inf
KINDS = {label(*row): row for row in dict(QUANTIZERS).items()}
KINDS |= {"DoReFa()": ("DoReFa", {}), "FakeQuant(4,-1)": ("FakeQuant", {"bits": 4, "axis": -1})}
DTYPES = ["float32", "float16", "bfloat16"]


@pytest.fixture
def check(jax, jnp):
    def check(quantizer, x, values=None, slopes=None, bound=0):
        y, backward = jax.vjp(quantizer, jnp.asarray(np.float32(x)))
        if values is not None:
            assert_within(y, np.float32(values), bound, "values")
        if slopes is not None:
            assert_within(backward(jnp.ones_like(y))[0], np.float32(slopes), bound, "slopes")

    return check


@clause("QUANT-9")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "arguments"), KINDS.values(), ids=KINDS)
def test_type_is_kept_under_transformations(quant, hk, jax, jnp, rng, name, arguments, dtype):
    quantizer = getattr(quant, name)(**arguments)
    x = jnp.asarray(rng.integers(-12, 12, size=(2, 4, 3)) / 8, dtype)

    def both(f, x):
        y, backward = jax.vjp(f, x)
        return jnp.stack([y, *backward(x)])

    each = jnp.stack([both(quantizer, row) for row in x], axis=1)
    assert each.dtype == x.dtype
    mapped = both(jax.jit(hk.vmap(quantizer, split_rng=False)), x)
    assert_identical(mapped, each)
    assert quantizer(x[:0]).shape == (0, 4, 3)
    assert np.isnan(float(quantizer(x.at[0, 0, 0].set(NAN))[0, 0, 0]))


@clause("QUANT-9")
def test_quantizers_compare_by_value(quant):
    assert quant.SteSign() == quant.SteSign(1.0)
    assert hash(quant.SteSign()) == hash(quant.SteSign(1.0))
    assert quant.SteSign() not in (quant.SteSign(2), quant.SteHeaviside())


@clause("QUANT-9")
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_dtype_is_kept(quant, jnp, dtype):
    x = jnp.asarray([-0.5, 2.0], dtype)
    assert_identical(quant.SteSign()(x), np.array([-1, 1], jnp.dtype(dtype)))


@clause("QUANT-9")
def test_the_slope_multiplies_even_an_infinite_cotangent(quant, jax, jnp):
    _, backward = jax.vjp(quant.SteSign(), jnp.asarray([0.5, 2.0]))
    assert_identical(backward(jnp.asarray([INF, INF]))[0], np.float32([INF, 0]))


@clause("QUANT-9")
def test_no_op_takes_integers(quant, jnp):
    assert_identical(quant.NoOp(3)(jnp.asarray([5, -2])), np.int32([5, -2]))
    assert quant.NoOp(3).precision == 3


@clause("QUANT-9")
def test_integers_are_refused(quant, jnp):
    with pytest.raises(TypeError):
        quant.SteSign()(jnp.asarray([5, -2]))


@clause("QUANT-10")
@pytest.mark.parametrize("key", [*(label(*row) for row in QUANTIZERS), *FUNCTIONS])
def test_recorded_values_and_gradients(quant, jax, jnp, key):
    name, arguments = {label(*row): row for row in QUANTIZERS}.get(key, (key, None))
    f = getattr(quant, name) if arguments is None else getattr(quant, name)(**arguments)
    recorded = vectors.load("quantization")
    y, backward = jax.vjp(f, jnp.asarray(recorded["x"]))
    (gradient,) = backward(jnp.asarray(recorded["cotangent"]))
    for found, expected in zip((y, gradient), recorded[key], strict=True):
        assert_within(found, expected, 1e-6 * np.abs(expected).max())


@clause("QUANT-11")
def test_zeros_and_nan(quant, check):
    x = [-INF, -1e-37, -0.0, 0.0, 1e-37, INF, NAN, -NAN]
    signs = [quant.SteSign(), quant.ApproxSign(), quant.SwishSign()]
    for f in (quant.sign, *signs):
        check(f, x, [-1, -1, 1, 1, 1, 1, NAN, NAN])
    for f in (quant.heaviside, quant.SteHeaviside()):
        check(f, x, [0, 0, 0, 0, 1, 1, NAN, NAN])
    assert {q.precision for q in (*signs, quant.SteHeaviside())} == {1}


@clause("QUANT-11")
@pytest.mark.parametrize("dtype", DTYPES)
def test_subnormals_have_a_sign(quant, jax, jnp, dtype):
    dtype = jnp.dtype(dtype)
    least = np.array([1, 1 + 2 ** (8 * dtype.itemsize - 1)], f"u{dtype.itemsize}").view(dtype)
    for f, expected in [(quant.SteSign(), [1, -1]), (quant.SteHeaviside(), [1, 0])]:
        for call in (f, jax.jit(f)):
            assert_within(call(jnp.asarray(least)), expected, 0)


@clause("QUANT-12")
def test_clipped_slopes(quant, check):
    x = [-1.5, -1, -0.5, 0, 1, np.nextafter(np.float32(1), 2), NAN]
    for kind in (quant.SteSign, quant.SteHeaviside):
        check(kind(), x, slopes=[0, 1, 1, 1, 1, 0, 0])
        check(kind(clip_value=0.5), x, slopes=[0, 0, 1, 1, 0, 0, 0])
        check(kind(clip_value=None), x, slopes=[1] * 7)
    check(quant.ApproxSign(), x, slopes=[0, 0, 1, 2, 0, 0, 0])


@clause("QUANT-12")
@pytest.mark.parametrize("side", [1, -1])
def test_the_swish_slope(quant, check, side):
    x, slopes = np.array([0, 0.05, 0.5, 1, 1.5]), [5, 4.8462, -0.0846, -0.195, -0.0303]
    check(quant.SwishSign(), side * x, slopes=slopes, bound=5e-5)
    check(quant.SwishSign(), [side * 20, side * 100], slopes=[0, 0])


@clause("QUANT-13")
def test_three_levels(quant, check):
    assert quant.SteTern().precision == 2
    check(quant.SteTern(), [-2, -0.05, -0.049, 0, 0.05], [-1, -1, 0, 0, 1], [0, 1, 1, 1, 1])
    check(quant.SteTern(threshold_value=0.0), [-0.01, 0, 0.01], [-1, 0, 1])
    check(quant.SteTern(ternary_weight_networks=True), [[-1, -0.3], [0.2, 0.5]], [[-1, 0], [0, 1]])


@clause("QUANT-14")
def test_a_scale_for_each_channel(quant, check):
    scaled = quant.MagnitudeAwareSign()
    assert scaled.precision == 1
    check(scaled, [[0.5, -2], [0, 1]], [[0.25, -1.5], [0.25, 1.5]], [[0.25, 0], [0.25, 1.5]])
    check(scaled, [0.5, -2, 0], [0.5, -2, 0])


@clause("QUANT-15")
def test_dorefa_activations(quant, check):
    x = [-0.1, 0, 0.5, 1, 1.1]
    check(quant.DoReFa(1), x, [0, 0, 0, 1, 1], [0, 1, 1, 1, 0])
    check(quant.DoReFa(), x, [0, 0, 2 / 3, 1, 1], [0, 1, 1, 1, 0], bound=1e-7)
    assert quant.DoReFa(5).precision == 5
    with pytest.raises(ValueError):
        quant.DoReFa(mode="kernels")


@clause("QUANT-15")
def test_dorefa_weights(quant, check):
    x, two_bits = np.array([-2, -0.3, 0, 0.3, 1]), quant.DoReFa(2, mode="weights")
    slopes = (1 - np.tanh(x) ** 2) / np.tanh(2)
    check(two_bits, x, [-1, -1 / 3, 1 / 3, 1 / 3, 1], slopes, bound=1e-6)
    check(two_bits, [0, 0], [1 / 3, 1 / 3], [0, 0], bound=1e-7)
    check(quant.DoReFa(1, mode="weights"), x, [-1, -1, -1, 1, 1])


@clause("QUANT-17")
def test_symmetric_integers(quant, check):
    x = np.array([[-3, 0.5, 0], [1.5, 0.75, 0], [2.5, 0.3, 0]])
    check(quant.FakeQuant(3), x, [[-3, 0, 0], [2, 1, 0], [2, 0, 0]], np.ones((3, 3)))
    by_column = np.array([[-3, 0.5, 0], [2, 0.75, 0], [2, 0.25, 0]])
    check(quant.FakeQuant(3, axis=-1), x, by_column, np.ones((3, 3)))
    check(quant.FakeQuant(3, axis=0), x.T, by_column.T)
    assert quant.FakeQuant(8).precision == 8
    with pytest.raises(ValueError):
        quant.FakeQuant(1)


@clause("QUANT-18")
def test_names(quant):
    for alias, name in {
        "ste_sign": "SteSign",
        "approx_sign": "ApproxSign",
        "swish_sign": "SwishSign",
        "magnitude_aware_sign": "MagnitudeAwareSign",
        "ste_heaviside": "SteHeaviside",
        "ste_tern": "SteTern",
        "dorefa_quantizer": "DoReFa",
    }.items():
        kinds = {type(quant.get_quantizer(given)) for given in (alias, name)}
        assert kinds == {getattr(quant, name)}
    for given in (None, abs, quant.SteSign()):
        assert quant.get_quantizer(given) is given
    for wrong in ("sing", 42):
        with pytest.raises(ValueError):
            quant.get_quantizer(wrong)


@clause("QUANT-24")
def test_a_quantizer_of_ones_own(quant, check, jnp):
    class Coarse(quant.Quantizer):
        def forward(self, x):
            return jnp.astype(x, np.int32)

    class Steep(Coarse):
        def slope(self, x):
            return 2 * x

    check(Coarse(), [0.5, 2.5], [0, 2], [1, 1])
    check(Steep(), [0.5, 2.5], [0, 2], [1, 5])
    assert Coarse()(jnp.ones(1, np.float16)).dtype == np.float16
