"""Operations of the user's own."""

import numpy as np
import pytest
import scipy.special

import refnn
from refnn import numpy as jnp
from refnn.ops import Elementwise, Primitive

X = np.float32([0.5, 1, 2])
MODES = pytest.mark.parametrize("wrap", [lambda f: f, refnn.jit], ids=["eager", "jit"])
BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])

polygamma = Elementwise(
    "polygamma",
    lambda x, order: scipy.special.polygamma(order, x),
    lambda d, y, x, order: d * polygamma(x, order=order + 1),
)


def same_type(x):
    return x


@MODES
@BACKENDS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("derivative", [refnn.grad, refnn.jacfwd])
def test_one_partial_gives_both_modes_and_every_order(derivative, dtype, backend, wrap):
    third = refnn.vmap(derivative(derivative(lambda x: polygamma(x, order=1))))
    with refnn.use_backend(backend):
        found = wrap(third)(jnp.asarray(X, dtype))
    assert found.dtype == jnp.dtype(dtype)
    expected = scipy.special.polygamma(3, X.astype(float))
    np.testing.assert_allclose(found.numpy().astype(float), expected, float(jnp.finfo(dtype).eps))


@MODES
@pytest.mark.parametrize(("derivative", "rule"), [(refnn.jacrev, "vjp"), (refnn.jacfwd, "jvp")])
@pytest.mark.parametrize("inside", ["nothing", "scan", "vmap", "an argument"])
def test_a_missing_rule_raises(inside, derivative, rule, wrap):
    twice = Primitive("twice", same_type, lambda x: 2 * x)
    f = {
        "nothing": twice,
        "scan": lambda x: refnn.scan(lambda y, _: (twice(y), None), x, None, 2)[0],
        "vmap": refnn.vmap(twice),
        "an argument": lambda x: Elementwise("twice", np.add, lambda d, *_: d)(x, x),
    }[inside]
    with pytest.raises(NotImplementedError, match=f"twice has no `{rule}` rule.*differentiable"):
        wrap(derivative(f))(X)


def test_a_missing_rule_is_no_error_where_no_gradient_needs_it():
    twice = Primitive("twice", same_type, lambda x: 2 * x)
    loop = lambda x: refnn.scan(lambda y, _: (y * x, twice(y)), x, None, 2)[0]
    assert refnn.grad(loop)(2.0) == 12


def test_a_zero_derivative_is_declared():
    step = Primitive("step", same_type, np.sign, differentiable=False)
    scale = Elementwise("scale", np.multiply, lambda d, y, x, k: d * k, None)
    for derivative in (refnn.grad, refnn.jacfwd):
        assert derivative(lambda x: step(x) + scale(x, x))(3.0) == 3


@MODES
@BACKENDS
@pytest.mark.parametrize(
    ("kernel", "found"),
    [(lambda x: x[:1], r"float32\[1\]"), (lambda x: x.astype(float), r"float64\[3\]")],
)
def test_a_kernel_must_return_the_type_that_was_inferred(kernel, found, backend, wrap):
    wrong = Primitive("wrong", same_type, kernel)
    with refnn.use_backend(backend), pytest.raises(TypeError, match=f"'wrong'.*{found}.*float32"):
        wrap(lambda x: wrong(x) + x)(jnp.asarray(X))


def test_a_rule_must_return_the_type_of_its_argument():
    twice = Primitive("twice", same_type, lambda x: 2 * x, vjp=[lambda g, y, x: g.sum()])
    with pytest.raises(TypeError, match=r"`vjp` rule of twice returned float32\[\]"):
        refnn.grad(lambda x: twice(x).sum())(X)


def test_a_name_that_backends_know_is_refused():
    with pytest.raises(ValueError, match="already have a kernel named 'gelu'"):
        Primitive("gelu", same_type, np.sinh)


@MODES
def test_several_results(wrap):
    def vjp(cotangents, results, args, needed):
        signed = zip(cotangents, [results[1], -results[0]])
        return [sum(g * slope for g, slope in signed if g is not None)]

    def jvp(tangents, results, args):
        return [tangents[0] * results[1], -tangents[0] * results[0]]

    sincos = Primitive(
        "sincos", lambda x: [x, x], lambda x: (np.sin(x), np.cos(x)), vjp=vjp, jvp=jvp
    )
    for derivative in (refnn.grad, refnn.jacfwd):
        found = wrap(refnn.vmap(derivative(lambda x: sum(sincos.results(x)))))(X)
        np.testing.assert_allclose(found, np.cos(X) - np.sin(X), 1e-6)
    # The rows of a primitive without a batching rule are differentiated one by one.
    mapped = lambda x: refnn.vmap(lambda x: sincos.results(x)[1])(x).sum()
    np.testing.assert_allclose(wrap(refnn.hessian(mapped))(X), np.diag(-np.cos(X)), 1e-6)


def test_numbers_and_numpy_data_are_taken_as_arrays():
    assert polygamma(1.0, order=1) == np.float32(np.pi**2 / 6)
    assert polygamma(X, order=0).shape == (3,)


def test_a_python_number_takes_the_dtype_beside_it():
    beta = Elementwise("beta", scipy.special.beta, None)
    assert beta(jnp.ones((), "float16"), 2).tolist() == 0.5


def test_a_batching_rule_must_return_the_batch_first():
    twice = Primitive("twice", same_type, lambda x: 2 * x, batch=lambda _, x: twice(x).T)
    with pytest.raises(TypeError, match=r"`batch` rule of twice .*float32\[4,2\] is due"):
        refnn.vmap(twice)(jnp.ones((4, 2)))


def test_a_reference_may_reuse_its_memory_and_return_a_named_tuple():
    out = np.empty(3, "float32")
    twice = Primitive("twice", same_type, lambda x: np.multiply(x, 2, out))
    assert [y.tolist() for y in (twice(X), twice(-X))] == [[1, 2, 4], [-1, -2, -4]]
    eigh = Primitive("eigh", lambda x: [x.with_shape(x.shape[1:]), x], np.linalg.eigh)
    assert eigh.results(np.diag(X))[0].tolist() == X.tolist()
