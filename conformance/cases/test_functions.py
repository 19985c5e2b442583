"""The array functions. Most cases are a formula, run with `xp` as NumPy and as the subject.

The operands are small whole numbers, so that sums and products are exact in any order. How close
each kernel comes to the truth is the business of the operations' cases.
"""

import array
import math

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within, ulps


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture
def operands(rng):
    x = rng.choice(floats(-3, -2, -1, 1, 2, 3), (2, 3, 4))
    return {
        "x": x,
        "m": rng.choice(floats(-3, -1, 2), (4, 4)),
        "v": floats(2, -1, 3, 1),
        "n": x.astype(np.int32),
        "mask": np.arange(12).reshape(3, 4) % 3 > 0,
        "edge": floats(0, 0.5, -1.5, 2.5, np.inf, -np.inf, np.nan),
    }


@pytest.fixture
def agrees(jax, jnp, operands):
    """Check a formula against NumPy, eagerly and jitted, to within a count of ulps."""

    def check(formula, count=0):
        def run(xp, names):
            results = eval(formula, {"xp": xp, **names})
            return list(results) if isinstance(results, list | tuple) else [results]

        wide = {k: x.astype(float) if x.dtype.kind == "f" else x for k, x in operands.items()}
        with np.errstate(all="ignore"):
            truths = [np.asarray(truth) for truth in run(np, wide)]
        arrays = {name: jnp.asarray(x) for name, x in operands.items()}
        for results in (run(jnp, arrays), jax.jit(lambda names: run(jnp, names))(arrays)):
            for actual, truth in zip(results, truths, strict=True):
                assert actual.dtype.name == truth.dtype.name.replace("64", "32")
                assert_within(actual, truth, ulps(truth, actual.dtype, count))

    return check


def formulas(*texts):
    return pytest.mark.parametrize("formula", texts)


@clause("FN-1")
def test_conversion(jnp):
    class Convertible:
        def __array__(self, dtype=None, copy=None):
            return np.array([0, 1, 2])

    for source in (range(3), Convertible(), array.array("i", [0, 1, 2]), (False, 1, np.int32(2))):
        assert_identical(jnp.asarray(source), np.array([0, 1, 2], np.int32))
    assert_identical(jnp.array([np.float16(1), 2.0]), np.array([1, 2], np.float16))
    assert_identical(jnp.array(1.5, ndmin=2), floats([1.5]))
    assert_identical(jnp.array([]), floats())
    with pytest.raises(ValueError):
        jnp.array([[1], [1, 2]])
    with pytest.raises(OverflowError):
        jnp.array(300, "uint8")


@clause("FN-1")
def test_a_list_of_arrays_keeps_their_gradients(jax, jnp):
    gradient = jax.grad(lambda x: jnp.array([[x, 1], [2, x * x]]).sum())
    assert float(gradient(3.0)) == float(jax.jit(gradient)(3.0)) == 7


@clause("FN-2")
@formulas(
    "xp.zeros((2, 0)), xp.ones(3), xp.ones((), bool), xp.full(2, 7), xp.full((2, 4), v)",
    "xp.zeros_like(n), xp.ones_like(x, int, shape=2), xp.full_like(n, 2.5)",
    "xp.arange(4), xp.arange(-2), xp.arange(2.5), xp.arange(5, 0, -2), xp.arange(0, 1, 0.25)",
    "xp.eye(3), xp.eye(2, 4, 1, int), xp.eye(3, k=-2, dtype=bool)",
    "xp.linspace(0, 1, 0), xp.linspace(2, 3, 1), xp.linspace(v, 5, 3, axis=-1)",
    "xp.linspace(0, 1, 4, endpoint=False, retstep=True)",
    "xp.linspace(-5, 5, 5, dtype=int)",
)
def test_creation(agrees, formula):
    agrees(formula)


@clause("FN-2")
def test_linspace_hits_both_ends(jnp):
    assert_identical(jnp.linspace(0.1, 0.7, 50)[::49], floats(0.1, 0.7))


@clause("FN-3")
@formulas(
    "x.reshape(-1, 4), xp.reshape(x, (4, 6), order='F'), x.ravel(), x[:0].reshape(-1, 2)",
    "x.T, x.mT, x.transpose(1, -1, 0), xp.swapaxes(x, 0, -1), xp.moveaxis(x, (0, 1), (-1, 0))",
    "xp.expand_dims(v, (0, -1)), xp.squeeze(x[:1, :1]), xp.squeeze(x[:1, :1], 1)",
    "xp.broadcast_to(x[:, :1], (5, 2, 3, 4)), xp.broadcast_to(1, 3)",
    "xp.concatenate([x, n], -1), xp.concatenate(x), xp.concatenate([x, v], axis=None)",
    "xp.stack([x, -x], 2), xp.stack([1, 2.5]), xp.stack([n, n], dtype=float)",
    "xp.split(x, 2, axis=-1) + xp.split(v, [1, 1, 3])",
)
def test_rearranging(agrees, formula):
    agrees(formula)


@clause("FN-3")
def test_questions_about_shapes(jnp):
    x = jnp.zeros((2, 3))
    assert (jnp.shape(x), jnp.ndim(x), jnp.size(x), jnp.size(x, 1)) == ((2, 3), 2, 6, 3)
    assert (jnp.shape(1.0), jnp.broadcast_shapes((2, 1), (0,), ())) == ((), (2, 0))


@clause("FN-4")
@pytest.mark.parametrize(
    ("formula", "error"),
    [
        ("x + x[:, :2]", TypeError),
        ("x.reshape(5, -1)", TypeError),
        ("x.reshape(-1, -1)", TypeError),
        ("xp.concatenate([x, x[:, :2]])", TypeError),
        ("xp.concatenate([x, v])", TypeError),
        ("x @ x", TypeError),
        ("x.T @ v", TypeError),
        ("xp.broadcast_to(v, (2, 3))", ValueError),
        ("xp.squeeze(x, 0)", ValueError),
        ("xp.stack([x, v])", ValueError),
        ("xp.split(v, 3)", ValueError),
        ("xp.einsum('abc,a', x, v)", ValueError),
        ("xp.einsum('ab', x)", ValueError),
        ("x.sum(3)", ValueError),
        ("x.sum((0, -3))", ValueError),
    ],
)
def test_shapes_that_do_not_fit(jnp, operands, formula, error):
    with pytest.raises(error):
        eval(formula, {"xp": jnp, **{name: jnp.asarray(x) for name, x in operands.items()}})


@clause("FN-5")
@formulas(
    "x + v, x - 1, 2 * x, n / 4, -x, abs(x), xp.sign(edge), xp.square(n)",
    "x // v, x % v, n // -2, n % -2, 7 // n",
    "xp.floor(edge), xp.ceil(edge), xp.round(edge), xp.round(n)",
    "xp.maximum(edge, 0), xp.minimum(x, v), xp.clip(x, -1, v), xp.clip(n, None, 1)",
    "mask + mask[0], mask * mask[0], ~mask, mask ^ True, n & 6, n | 1, n << 2, n >> 1",
)
def test_exact_elementwise_functions(agrees, formula):
    agrees(formula)


@clause("FN-5")
@pytest.mark.parametrize("name", ["sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"])
def test_each_name_means_its_function(agrees, name):
    agrees(f"xp.{name}(edge), xp.{name}(n)", count=8)


@clause("FN-5")
def test_functions_of_several_steps(agrees):
    agrees("xp.logaddexp(edge[:, None], edge), xp.logaddexp(1000 * v, 999)", count=8)
    agrees("xp.round(v / 8, 2), xp.round(17 * v, -1)", count=2)


@clause("FN-6")
def test_powers(agrees, jnp):
    agrees("n**0, n**1, n**19, n ** abs(n), 2 ** abs(n), x**5")
    agrees("x**-3, abs(x) ** 0.5, x**n, 2.0**v", count=8)
    assert_identical(jnp.uint8(3) ** jnp.uint8(41), np.uint8(3**41 % 256))
    assert (jnp.ones(1, "bfloat16") ** 3).dtype == jnp.bfloat16
    with pytest.raises(TypeError):
        jnp.arange(3) ** -1


@clause("FN-6")
@pytest.mark.parametrize("exponent", range(4))
def test_derivatives_of_powers_at_zero(jax, exponent):
    derivative = lambda x: x**exponent
    for order in range(1, 5):
        derivative = jax.grad(derivative)
        assert float(derivative(0.0)) == (math.factorial(order) if order == exponent else 0)


@clause("FN-7")
def test_integer_division_by_zero(agrees):
    agrees("n // 0, n % 0")


@clause("FN-8")
@formulas(
    "edge == edge, edge != edge, edge < 0.5, edge <= 0.5, edge > 0.5, edge >= 0.5",
    "xp.greater(x, v), xp.greater_equal(x, v), xp.less(x, v), xp.not_equal(n, v)",
    "xp.logical_and(edge, 2), xp.logical_or(edge, 0), xp.logical_not(edge)",
    "xp.isnan(edge), xp.isinf(edge), xp.isfinite(edge), xp.isinf(n), xp.isfinite(mask)",
    "xp.isclose(edge[:, None], edge), xp.isclose(edge, edge, equal_nan=True)",
    "xp.isclose(1, 2, rtol=0.5), xp.isclose(2, 1, rtol=0.5), xp.isclose(n, 0, atol=1)",
    "xp.allclose(x, x + 1e-6), xp.allclose(edge, edge)",
    "xp.array_equal(x, n), xp.array_equal(v, v[None]), xp.array_equal(edge, edge, True)",
)
def test_comparisons(agrees, formula):
    agrees(formula)


@clause("FN-9")
def test_where_chooses(agrees, jax, jnp):
    agrees("xp.where(mask, x, 0), xp.where(edge, 1, 0.5)")
    gradient = jax.grad(lambda x: jnp.where(x > 0, 2 * x, 3 * x).sum())(floats(1, -1))
    assert_identical(gradient, floats(2, 3))


@clause("FN-9")
def test_where_finds(jax, jnp):
    mask = jnp.array([[0, 1, 1], [1, 0, 0]])
    assert [i.tolist() for i in jnp.where(mask)] == [[0, 0, 1], [1, 2, 0]]
    padded = jax.jit(lambda mask: jnp.where(mask, size=4, fill_value=-1))(mask)
    assert [i.tolist() for i in padded] == [[0, 0, 1, -1], [1, 2, 0, -1]]


@clause("FN-10")
@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "all", "any", "mean", "var", "std"])
@pytest.mark.parametrize("axes", ["", "1", "(-1, 0), keepdims=True", "()"])
def test_reductions(agrees, name, axes):
    # Only an average rounds: up to 24 terms of one sign, each on its way in and as it is added.
    count = 48 if name in ("mean", "var", "std") else 0
    agrees(f"xp.{name}(x % 3, {axes})", count)


@clause("FN-10")
@formulas(
    "xp.sum(x, 1, where=mask, initial=5), xp.prod(x, 2, where=mask, initial=2)",
    "n.sum(dtype=float), x.sum(dtype=int), (x > 0).any(1, where=mask)",
    "x.max(1, where=mask, initial=-2), x.min(initial=-9), (x > 0).all(1, where=mask)",
    "x.mean(1, where=mask), x.var(1, where=mask), x.var(0, ddof=1), xp.var(x, 0, correction=1)",
    "x.argmax(), x.argmin(1), x.argmax(-1, keepdims=True), x.argmin(keepdims=True)",
    "x.cumsum(), x.cumsum(1), n.cumsum(-1, dtype=float)",
)
def test_options_of_reductions(agrees, formula):
    agrees(formula)


@clause("FN-10")
def test_numpy_can_call_the_methods(jnp):
    x = jnp.array([1.0, 3.0])
    assert [float(f(x)) for f in (np.sum, np.mean, np.max, np.std, np.argmax)] == [4, 2, 3, 1, 1]
    with pytest.raises(NotImplementedError):
        x.sum(out=np.zeros(()))


@clause("FN-11")
def test_reductions_of_nothing(agrees, jnp):
    agrees("x[:0].sum(0), x[:0].prod(0), x[:0].all(), x[:0].any(), x[:0].max(0, initial=1)")
    assert_identical(jnp.zeros((0, 1)).mean(0), floats(np.nan))
    for reduce in (jnp.max, jnp.min, jnp.argmax, jnp.argmin):
        with pytest.raises(ValueError):
            reduce(jnp.zeros(0))


@clause("FN-11")
def test_nan_and_ties(agrees):
    agrees("edge.max(), edge.min(), edge.argmax(), edge.argmin(), mask.argmax(1), mask.argmin(1)")


@clause("FN-12")
@pytest.mark.parametrize(
    ("formula", "at", "expected"),
    [
        ("xp.maximum(x, 0)", [-1, 0, 1], [0, 0.5, 1]),
        ("xp.minimum(x, 0)", [-1, 0, 1], [1, 0.5, 0]),
        ("xp.clip(x, 0, 2)", [0, 1, 2, 3], [0.5, 1, 0.5, 0]),
        ("x.max()", [2, 1, 2], [0.5, 0, 0.5]),
        ("x.min()", [1, 1, 2], [0.5, 0.5, 0]),
        ("abs(x)", [-1, 0, 1], [-1, 1, 1]),
        ("x.prod()", [2, 0, 3], [0, 6, 0]),
        ("x.prod()", [0, 0, 3], [0, 0, 0]),
        ("xp.logaddexp(x, 0)", [-1000, 0, 1000], [0, 0.5, 1]),
    ],
)
def test_gradients_at_edges(jax, jnp, formula, at, expected):
    gradient = jax.grad(lambda x: eval(formula, {"xp": jnp, "x": x}).sum())(jnp.array(at, float))
    assert_within(gradient, expected, ulps(expected, np.float32, 2))


@clause("FN-12")
def test_second_derivatives_at_edges(jax, jnp):
    row = jax.grad(lambda x: jax.grad(jnp.prod)(x)[0])(jnp.array([0.0, 0, 3]))
    assert_identical(row, floats(0, 3, 0))
    curvature = jax.grad(jax.grad(lambda x: jnp.logaddexp(x, 0)))(0.0)
    assert_within(curvature, 0.25, ulps(0.25, np.float32, 2))


@clause("FN-13")
@formulas(
    "v @ v, m @ v, v @ m, m @ m, x @ m, x @ v, v @ x.mT, m @ x.mT, x[:, None] @ x.mT",
    "xp.dot(x, x.mT), xp.dot(v, x.mT), xp.dot(x, v), xp.dot(x, m), xp.dot(2, x)",
    "n @ n.mT, mask @ mask.T, x[..., :0] @ m[:0], x[:0] @ m",
)
def test_products(agrees, formula):
    agrees(formula)


@clause("FN-13")
def test_preferred_element_type(jnp):
    x = jnp.full(4, 100, "int8")
    assert_identical(jnp.dot(x, x, preferred_element_type="int32"), np.int32(40_000))
    y = jnp.ones(257, "bfloat16")
    assert_identical(jnp.matmul(y, y, preferred_element_type="float32"), np.float32(257))


@clause("FN-14")
@formulas(
    "xp.einsum('bij,jk->bik', x, m), xp.einsum('bik,bjk->bij', x, x), xp.einsum('i,j', v, v)",
    "xp.einsum('bAa', x), xp.einsum('ijk->j', x), xp.einsum('ijk,k->i', x, v)",
    "xp.einsum(',i', 2, v), xp.einsum('ij,k', m, v)",
    "xp.einsum('...k,...k->...', x, m[:3]), xp.einsum('i...,...', x, v)",
    "xp.einsum('ii', m), xp.einsum('ii->i', m), xp.einsum('iji,j', x[:, :, :2], v[:3])",
    "xp.einsum('ijk,ijk->ik', x, x[:, :1]), xp.einsum('ij,kj', mask, mask)",
    "xp.einsum('bij,jk,kl,l->bi', x, m, m, v), xp.einsum('i,i,i', v, v, v)",
    "xp.einsum(x, [..., 1], m, [1, 0], [0, ...]), xp.einsum(m, [1, 0])",
)
def test_einsum(agrees, formula):
    agrees(formula)
