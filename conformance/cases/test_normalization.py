"""Normalization, against its formulas in float64."""

import functools

import numpy as np
import pytest

from refnn.conformance.cases.layer_helpers import (
    EPS,
    central_differences,
    init_and_apply,
    normal,
    shapes,
)
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within

LAYERS = {
    "layer": lambda hk: hk.LayerNorm(-1, True, True),
    "instance": lambda hk: hk.InstanceNorm(True, True),
    "group": lambda hk: hk.GroupNorm(2),
    "rms": lambda hk: hk.RMSNorm(-1),
}
AFFINE = {
    "layer": lambda hk, **options: hk.LayerNorm([1, 2], **options),
    "instance": lambda hk, **options: hk.InstanceNorm(**options),
    "group": lambda hk, **options: hk.GroupNorm(1, **options),
}


@pytest.fixture
def run(hk):
    return functools.partial(init_and_apply, hk)


def standardized(x, axes, eps=1e-5):
    x = np.float64(x)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def assert_close(actual, expected):
    """Allow for sums of up to a hundred terms, each of about the size of the largest result."""
    assert_within(actual, expected, 100 * EPS * np.abs(expected).max())


@clause("NORM-1", "NORM-2")
@pytest.mark.parametrize(
    ("axis", "axes", "param_axis", "shape"),
    [
        (-1, 2, None, (6,)),
        (1, 1, None, (6,)),
        (1, 1, 1, (1, 5, 1)),
        ([2, 0], (0, 2), 2, (6,)),
        (slice(1, None), (1, 2), slice(1, None), (1, 5, 6)),
    ],
    ids=str,
)
def test_layer_norm(hk, run, rng, axis, axes, param_axis, shape):
    x, scale, offset = normal(rng, 4, 5, 6), normal(rng, *shape), normal(rng, *shape)
    inits = [hk.initializers.Constant(value) for value in (scale, offset)]
    y, params, state = run(
        lambda: hk.LayerNorm(axis, True, True, 0.1, *inits, param_axis=param_axis)(x)
    )
    assert (shapes(params), state) == ({"layer_norm/scale": shape, "layer_norm/offset": shape}, {})
    assert_close(y, standardized(x, axes, eps=0.1) * scale + offset)


@clause("NORM-1")
@pytest.mark.parametrize("axis", [0, 1])
def test_layer_norm_gradients(hk, jax, rng, axis):
    x, g = normal(rng, 5, 6), normal(rng, 5, 6)
    model = hk.transform(lambda x: (hk.LayerNorm(axis, True, True)(x) * g).sum())
    of_params, of_x = jax.grad(model.apply, (0, 2))(model.init(None, x), None, x)
    assert_close(of_x, central_differences(lambda x: (standardized(x, axis) * g).sum(), x))
    assert_close(of_params["layer_norm"]["scale"], (standardized(x, axis) * g).sum(0))
    assert_close(of_params["layer_norm"]["offset"], np.float64(g).sum(0))


@clause("NORM-1")
def test_an_axis_is_ints_or_a_slice(hk, run):
    with pytest.raises(ValueError):
        run(lambda: hk.LayerNorm("last", True, True))


@clause("NORM-3")
@pytest.mark.parametrize("kind", AFFINE)
@pytest.mark.parametrize("shape", [(), (6,), (4, 1, 1), (2, 4, 5, 6)], ids=str)
def test_a_given_scale_and_offset(hk, run, rng, kind, shape):
    x, scale, offset = normal(rng, 4, 5, 6), normal(rng, *shape), normal(rng, 6)
    build = functools.partial(AFFINE[kind], hk, create_scale=False, create_offset=False)
    y, params, _ = run(lambda: build()(x, scale, offset))
    assert not params
    assert_close(y, standardized(x, 1 if kind == "instance" else (1, 2)) * scale + offset)


@clause("NORM-3")
@pytest.mark.parametrize("kind", AFFINE)
@pytest.mark.parametrize("name", ["scale", "offset"])
def test_a_scale_or_offset_has_one_source(hk, jnp, run, kind, name):
    build, x = functools.partial(AFFINE[kind], hk), jnp.ones([1, 2, 3])
    with pytest.raises(ValueError):
        run(lambda: build(create_scale=True, create_offset=True)(x, **{name: x}))
    with pytest.raises(ValueError):
        run(lambda: build(create_scale=False, create_offset=False, **{f"{name}_init": jnp.ones}))


@clause("NORM-4")
@pytest.mark.parametrize(
    ("layout", "axes", "shape"), [("NHWC", (1, 2), (5,)), ("NCHW", (2, 3), (1, 3, 1, 1))], ids=str
)
def test_instance_norm(hk, run, rng, layout, axes, shape):
    x = normal(rng, 2, 3, 4, 5)
    y, params, _ = run(lambda: hk.InstanceNorm(True, False, data_format=layout)(x))
    assert shapes(params) == {"instance_norm/scale": shape}
    assert_close(y, standardized(x, axes))


@clause("NORM-5")
@pytest.mark.parametrize(
    ("layout", "axis", "axes", "shape"),
    [
        ("NWC", slice(1, None), (1, 2), (12,)),
        ("NWC", 2, 2, (12,)),
        ("NCW", slice(1, None), (1, 2), (12, 1)),
    ],
    ids=str,
)
def test_group_norm(hk, run, rng, layout, axis, axes, shape):
    x, scale, channels = normal(rng, 2, 12, 12), normal(rng, *shape), layout.index("C")
    init = hk.initializers.Constant(scale)
    y, params, _ = run(lambda: hk.GroupNorm(2, axis, scale_init=init, data_format=layout)(x))
    assert shapes(params) == {"group_norm/scale": shape, "group_norm/offset": shape}
    groups = [standardized(group, axes) for group in np.split(x, 2, channels)]
    assert_close(y, np.concatenate(groups, channels) * scale)


@clause("NORM-5")
@pytest.mark.parametrize("calls", [[(1, 3)], [(1, 4), (1, 1, 4)]], ids=["uneven", "new_rank"])
def test_group_norm_refuses(hk, jnp, run, calls):
    with pytest.raises(ValueError):
        run(lambda: list(map(hk.GroupNorm(2), map(jnp.ones, calls))))


@clause("NORM-6", "NORM-2")
@pytest.mark.parametrize(("axis", "shape"), [(2, (6,)), ((0, 1), (4, 5, 1))], ids=str)
def test_rms_norm(hk, run, rng, axis, shape):
    x, scale = normal(rng, 4, 5, 6) + 1, normal(rng, *shape)
    init = hk.initializers.Constant(scale)
    y, params, _ = run(lambda: hk.RMSNorm(axis, 0.1, init, param_axis=axis)(x))
    assert shapes(params) == {"rms_norm/scale": shape}
    assert_close(y, x / np.sqrt((np.float64(x) ** 2).mean(axis, keepdims=True) + 0.1) * scale)


@clause("NORM-6")
def test_rms_norm_without_a_scale(hk, jnp, run):
    y, params, _ = run(lambda: hk.RMSNorm(0, 0.0, create_scale=False)(jnp.array([4.0, 0, 0, 0])))
    assert (y.tolist(), params) == ([2, 0, 0, 0], {})
    with pytest.raises(ValueError):
        run(lambda: hk.RMSNorm(0, scale_init=jnp.ones, create_scale=False))


@clause("NORM-7")
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
def test_dtypes_follow_the_input(hk, jax, jnp, run, kind, dtype):
    y, params, _ = run(lambda: LAYERS[kind](hk)(jnp.ones([2, 3, 4], dtype)))
    assert {str(x.dtype) for x in jax.tree.leaves((y, params))} == {dtype.replace("int", "float")}


@clause("NORM-7")
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("kind", LAYERS)
def test_an_empty_batch_of_float64_host_data(hk, jax, run, kind):
    y, params, _ = run(lambda: LAYERS[kind](hk)(np.ones([0, 3, 4])))
    assert_identical(y, np.ones([0, 3, 4], np.float32))
    assert {str(x.dtype) for x in jax.tree.leaves(params)} == {"float32"}


@clause("NORM-8")
def test_the_variance_survives_large_values(hk, jnp, run):
    fast = functools.partial(hk.LayerNorm, 0, False, False, 0.0, use_fast_variance=True)
    assert run(lambda: fast()(jnp.array([9999.0, 10001.0])))[0].tolist() == [-1, 1]


@clause("NORM-8")
def test_the_mean_square_survives_large_values(hk, jnp, run):
    assert run(lambda: hk.RMSNorm(0)(jnp.array([-512, 512], "float16")))[0].tolist() == [-1, 1]


@clause("NORM-8")
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("dtype", "size"), [("float16", 15), ("bfloat16", 127), ("float32", 70)])
def test_squares_may_overflow(hk, jnp, run, kind, dtype, size):
    signs = (-1.0) ** np.indices([1, 4, 4]).sum(0)
    x = jnp.asarray(np.concatenate([signs * 2.0**size, signs * 1024]), dtype)
    y, _, _ = run(lambda: LAYERS[kind](hk)(x))
    assert_within(y, np.concatenate([signs, signs]), 2 * EPS)


@clause("NORM-9")
def test_an_axis_that_the_input_lacks(hk, jnp, run):
    for build in (lambda: hk.LayerNorm(2, True, True), lambda: hk.RMSNorm(0, param_axis=-3)):
        with pytest.raises(ValueError):
            run(lambda build: build()(jnp.ones([2, 3])), build)


@clause("NORM-9")
def test_group_norm_counts_the_axes_of_each_input(hk, run, rng):
    xs = normal(rng, 2, 4, 5), normal(rng, 2, 4, 10)
    ys, _, _ = run(lambda: list(map(hk.GroupNorm(2, -1, data_format="NCW"), xs)))
    for x, y in zip(xs, ys, strict=True):
        assert_close(y, standardized(x, 2))


@clause("NORM-10", "NORM-11")
def test_power_iteration(hk, jax, rng):
    def unit(x):
        return x / np.sqrt((x * x).sum() + 0.1)

    value, g = normal(rng, 2, 3, 4), normal(rng, 2, 3, 4)
    model = hk.transform_with_state(lambda value: hk.SpectralNorm(0.1, n_steps=2)(value))
    _, start = model.init(42, value)
    u = start["spectral_norm"]["u0"]
    assert_identical(u, jax.random.normal(jax.random.split(jax.random.PRNGKey(42))[1], [1, 4]))
    w = np.float64(value).reshape(6, 4)
    for _ in range(2):
        v = unit(np.asarray(u) @ w.T)
        u = unit(v @ w)

    def sigma(value):
        return (v @ value.reshape(6, 4) @ u.T).reshape(())

    y, state = model.apply({}, start, None, value)
    assert_close(y, value / sigma(value))
    assert_close(state["spectral_norm"]["u0"], u)
    assert_close(state["spectral_norm"]["sigma"], sigma(value))
    gradient = jax.grad(lambda value: (model.apply({}, start, None, value)[0] * g).sum())(value)
    assert_close(gradient, central_differences(lambda x: (x / sigma(x) * g).sum(), value))


@clause("NORM-10", "NORM-11")
def test_sigma_tends_to_the_largest_singular_value(hk, run, rng):
    def f():
        norm = hk.SpectralNorm(0.0, n_steps=12)
        norm(w)
        u0 = norm.u0
        norm(2 * w, update_stats=False)
        assert norm.u0 is u0
        return norm.sigma

    left, right = (np.linalg.qr(normal(rng, 3, 3))[0] for _ in range(2))
    w = left * np.float32([5, 2, 1]) @ right
    assert_close(run(f)[0], np.float64(5))


@clause("NORM-10", "NORM-11")
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float16", 15), ("float16", -20), ("bfloat16", 100), ("float32", -10), ("float32", 100)],
)
def test_spectral_norm_of_any_size(hk, jnp, run, dtype, size):
    y, _, state = run(lambda: hk.SpectralNorm(n_steps=3)(jnp.full([4, 4], 2.0**size, dtype)))
    assert y.dtype == dtype
    bound = 2 * 1e-4 / 4**2  # each `unit` is short by eps / sigma**2 / 2, and there are roundings
    assert_within(y, np.full([4, 4], 0.25), bound)
    assert_within(np.float64(state["spectral_norm"]["sigma"]) / 2.0**size, 4, 4 * bound)


@clause("NORM-10", "NORM-11")
def test_spectral_norm_outlives_zeros(hk, jnp, run):
    def f():
        norm = hk.SpectralNorm(n_steps=3)
        return norm(jnp.zeros([2, 2])), norm(64 * jnp.eye(2))

    zeros, eye = run(f)[0]
    assert_identical(zeros, np.zeros([2, 2], np.float32))
    assert_close(eye, np.eye(2))


@clause("NORM-11")
@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4)], ids=str)
def test_spectral_norm_refuses(hk, jnp, run, shape):
    with pytest.raises(ValueError):
        run(lambda: hk.SpectralNorm()(jnp.ones(shape), error_on_non_matrix=len(shape) > 2))


@clause("NORM-12")
def test_spectral_norm_of_a_tree(hk, jnp, run):
    tree = {"a/~/c": {"w": jnp.full([2, 2], 3.0), "b": jnp.ones(2)}}
    y, _, state = run(lambda: hk.SNParamsTree(0.0, ignore_regex=".*/b$")(tree))
    assert list(state) == ["sn_params_tree/a___tilde__c__w"]
    assert y["a/~/c"]["b"] is tree["a/~/c"]["b"]
    assert_close(y["a/~/c"]["w"], np.full([2, 2], 0.5))


@clause("NORM-12")
def test_moving_average_of_a_tree(hk, run):
    def f():
        ema = hk.EMAParamsTree(0.5, ignore_regex="b")
        for value, update_stats in [(3.0, True), (100.0, False), (6.0, True)]:
            averages = ema({"~": {"b": value}, "b": {"w": value}}, update_stats)
        return averages

    averages, _, state = run(f)
    assert list(state) == ["ema_params_tree/_tilde___b"]
    assert averages == {"~": {"b": 5.0}, "b": {"w": 6.0}}
