"""Every number here is a small dyadic fraction, so the expected values are exact."""

import contextvars
import functools
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


def doubled_slope(jax):
    """x * x, with a rule that claims the derivative 4x."""

    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (square(x), x), lambda x, g: (4 * x * g,))
    return square


@clause("GRAD-1")
def test_a_gradient_mirrors_its_argument(jax, jnp):
    params = {"w": jnp.asarray([1, 2], jnp.bfloat16), "unused": [jnp.ones((2, 1), jnp.float16)]}
    grads = jax.grad(lambda p, k: (p["w"].astype(jnp.float32) ** 2).sum() * k)(params, k=3)
    assert_identical(grads["w"], np.array([6, 12], jnp.bfloat16))
    assert_identical(grads["unused"][0], np.zeros((2, 1), np.float16))


@clause("GRAD-2")
def test_argnums_choose_the_arguments(jax):
    def f(a, b, c):
        return a + 2 * b + 3 * c

    assert jax.grad(f, 1)(0.0, 0.0, 0) == 2
    assert jax.grad(f, (2, 0))(0.0, 0, 0.0) == (3, 1)


@clause("GRAD-2")
def test_one_array_in_several_roles(jax, jnp):
    x = jnp.asarray(2.0)
    assert jax.grad(lambda a, b: a * b * b * x, (0, 1))(x, x) == (8, 16)


@clause("GRAD-3")
def test_value_and_aux_come_back(jax):
    def f(x):
        return x * x, {"cube": x**3}

    assert jax.value_and_grad(f, has_aux=True)(2.0) == ((4, {"cube": 8}), 4)
    assert jax.grad(f, has_aux=True)(2.0) == (4, {"cube": 8})


@clause("GRAD-4")
@pytest.mark.parametrize(
    ("f", "x"),
    [
        pytest.param(lambda x: x * 1.0, 1, id="integer-argument"),
        pytest.param(lambda x: x.reshape(1), np.float32(1), id="vector-result"),
        pytest.param(lambda x: x > 0, 1.0, id="boolean-result"),
        pytest.param(lambda x: (x, x), 1.0, id="two-results"),
    ],
)
def test_what_has_no_gradient_raises(jax, f, x):
    with pytest.raises(TypeError):
        jax.grad(f)(x)


@clause("GRAD-5")
def test_derivatives_of_every_order(jax):
    def f(x):
        return x**5

    for order in range(1, 7):
        f = jax.grad(f)
        assert f(2.0) == math.perm(5, order) * 2.0 ** (5 - order)


@clause("GRAD-5")
def test_nested_gradients_keep_their_arguments_apart(jax):
    assert jax.grad(lambda x: x * jax.grad(lambda y: x + y)(x))(3.0) == 1
    assert jax.grad(lambda x: x * jax.grad(lambda y: x * y)(x))(3.0) == 6


@clause("GRAD-6")
def test_reuse_and_broadcasting_add_up(jax, jnp):
    table = jnp.arange(6.0).reshape(2, 3)
    grad = jax.grad(lambda x: (x * table).sum() + x.sum())(jnp.ones((2, 1)))
    assert grad.tolist() == [[4], [13]]


@clause("GRAD-7")
def test_python_branches_on_values(jax):
    def square_until_large(x):
        while x < 10:
            x = x * x
        return x

    assert (jax.grad(square_until_large)(2.0), jax.grad(square_until_large)(4.0)) == (32, 8)


@clause("GRAD-7")
def test_a_chain_deeper_than_the_recursion_limit(jax):
    depth = 2 * sys.getrecursionlimit()
    assert (
        jax.grad(lambda x: functools.reduce(lambda y, _: y + x, range(depth), x))(0.0) == depth + 1
    )


@clause("GRAD-8")
@pytest.mark.parametrize(
    "convert", [np.tanh, np.asarray, math.sin, pickle.dumps], ids=lambda f: f.__name__
)
def test_leaving_for_numpy_raises(jax, convert):
    with pytest.raises(TypeError):
        jax.grad(lambda x: [convert(2 * x), x][1])(1.0)


@clause("GRAD-8")
def test_a_gradient_can_be_stopped_on_purpose(jax):
    assert jax.grad(lambda x: x * jax.lax.stop_gradient(x))(3.0) == 3
    assert jax.grad(lambda x: x * float(jax.lax.stop_gradient(x)))(3.0) == 3
    assert jax.grad(lambda x: x * x.item())(3.0) == 3


@clause("GRAD-9")
def test_the_backward_function_can_be_called_again(jax):
    result, backward, aux = jax.vjp(lambda a, b: ([a * b, a], -a), 2.0, 5.0, has_aux=True)
    assert (result, aux) == ([10, 2], -2)
    assert (backward([1.0, 0.0]), backward([1.0, 10.0])) == ((5, 2), (15, 2))


@clause("GRAD-9")
@pytest.mark.parametrize("cotangent", [np.float32([1]), np.float16([1, 1])], ids=["shape", "dtype"])
def test_a_wrong_cotangent_raises(jax, jnp, cotangent):
    with pytest.raises((TypeError, ValueError)):
        jax.vjp(jnp.sin, jnp.ones(2))[1](cotangent)


@clause("GRAD-10")
def test_jvp_is_the_directional_derivative(jax, jnp):
    primals, tangents = (jnp.asarray([1.0, 2.0]), 3.0), (jnp.asarray([1.0, 0.0]), 0.5)
    result, tangent = jax.jvp(lambda v, s: {"y": v * v * s}, primals, tangents)
    assert (result["y"].tolist(), tangent["y"].tolist()) == ([3, 12], [6.5, 2])


@clause("GRAD-10")
def test_jvp_and_grad_compose(jax):
    def cube(x):
        return x**3

    assert jax.jvp(jax.grad(cube), (2.0,), (1.0,)) == (12, 12)
    assert jax.grad(lambda x: jax.jvp(cube, (x,), (1.0,))[1])(2.0) == 12


@clause("GRAD-11")
@pytest.mark.parametrize(
    "order", ["grad", "jit grad", "grad jit", "grad remat", "jit grad jit remat"]
)
def test_a_custom_rule_survives_transformations(jax, order):
    f = doubled_slope(jax)
    for name in reversed(order.split()):
        f = getattr(jax, name)(f)
    assert (f(3.0), f(5.0)) == (12, 20)


@clause("GRAD-11")
def test_fwd_runs_only_under_differentiation(jax):
    f = jax.custom_vjp(lambda pair, y: pair[0] + pair[1] + y)
    f.defvjp(lambda pair, y: (100 * y, None), lambda _, g: (None, 7 * g))
    assert f((1.0, 2.0), 3.0) == 6
    assert jax.value_and_grad(f, (0, 1))((1.0, 2.0), 3.0) == (300, ((0, 0), 7))


@clause("GRAD-12")
def test_higher_derivatives_follow_the_rule(jax):
    square = doubled_slope(jax)
    assert jax.grad(jax.grad(square))(3.0) == 4
    # The first derivative of square(x) * x is 4x * x + square(x), and so the second is 12x.
    assert jax.grad(jax.grad(lambda x: square(x) * x))(3.0) == 36


@clause("GRAD-13")
def test_nondiff_arguments_are_passed_through(jax):
    f = jax.custom_vjp(lambda x, label: x, nondiff_argnums=(1,))
    f.defvjp(lambda x, label: (x, len(label)), lambda label, n, g: (g * n * int(label),))
    assert jax.grad(lambda x: f(x, "21"))(1.0) == 42


@clause("GRAD-14")
@pytest.mark.parametrize("argument", ["constant", "differentiated"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
def test_closing_over_a_differentiated_value_raises(jax, argument, traced):
    def outer(w):
        f = jax.custom_vjp(lambda x: x * w)
        f.defvjp(lambda x: (x * w, None), lambda _, g: (g,))
        return f(1.0 if argument == "constant" else w)

    with pytest.raises(Exception, match="clos|(?i:tracer)"):
        jax.grad(jax.jit(outer) if traced else outer)(2.0)


@clause("GRAD-14")
@pytest.mark.parametrize(
    "bwd", [lambda _, g: (g, g), lambda _, g: (g[:1],)], ids=["count", "shape"]
)
def test_a_wrong_bwd_raises(jax, jnp, bwd):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), bwd)
    with pytest.raises((TypeError, ValueError)):
        jax.grad(lambda x: f(x).sum())(jnp.ones(2))


@clause("GRAD-15")
def test_remat_keeps_values_and_derivatives(jax):
    runs = []

    def f(w, x):
        def block(x, power):
            runs.append(power)
            return w * x**power

        return jax.remat(block, static_argnums=(1,))(x, 3)

    assert jax.value_and_grad(f, (0, 1))(5.0, 2.0) == (40, (8, 60))
    assert runs == [3]
    assert jax.grad(jax.grad(f, 1))(5.0, 2.0) == 12


@clause("GRAD-16")
def test_nan_from_the_branch_not_taken(jax, jnp):
    assert np.isnan(jax.grad(lambda x: jnp.where(x >= 0, x, jnp.sqrt(-x)))(1.0))
    guarded = jax.grad(lambda x: jnp.where(x >= 0, x, jnp.sqrt(jnp.where(x >= 0, 1, -x))))
    assert guarded(1.0) == 1


@clause("GRAD-1")
def test_the_gradient_of_a_python_scalar_is_weak(jax, jnp):
    half = jnp.ones((), jnp.float16)
    assert (jax.grad(lambda x: x * x)(2.0) * half).dtype == "float16"
    assert (jax.grad(lambda x: x * x)(np.float32(2)) * half).dtype == "float32"


@clause("GRAD-10")
def test_jvp_refuses_a_custom_rule(jax):
    with pytest.raises(TypeError):
        jax.jvp(doubled_slope(jax), (3.0,), (1.0,))


@clause("GRAD-17")
def test_a_traced_custom_rule_cannot_read_state(hk, jax):
    scaled = jax.custom_vjp(lambda x: x * hk.get_state("k"))
    scaled.defvjp(lambda x: (scaled(x), hk.get_state("k")), lambda k, g: (g * k,))

    def f(x, wrap):
        hk.set_state("k", 2.0)
        y = wrap(scaled)(x)
        hk.set_state("k", 7.0)
        return y

    with hk.new_context():
        assert jax.grad(f)(1.0, lambda f: f) == 2
        with pytest.raises(TypeError):
            jax.grad(f)(1.0, hk.remat)


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@clause("GRAD-22")
@pytest.mark.parametrize("work", ["plain", "jit", "closure", "scan", "vmap", "grad"])
def test_work_handed_to_a_thread_is_not_dropped(jax, jnp, work):
    square = {
        "plain": lambda x: x * x,
        "jit": jax.jit(lambda x: x * x),
        "closure": lambda x: jax.jit(lambda: x * x)(),
        "scan": lambda x: jax.lax.scan(lambda y, _: (y * x, None), x, None, 1)[0],
        "vmap": lambda x: jax.vmap(lambda k: k * x * x)(jnp.ones(1))[0],
        "grad": lambda x: jax.grad(lambda y: x * y * y / 2)(x),
    }[work]
    three, one = np.float32(3), np.float32(1)
    square(three)  # so that `jit` has a program to find
    for derivative in (jax.grad, lambda f: lambda x: jax.jvp(f, (x,), (one,))[1]):
        for f in (lambda x: in_a_thread(square, x), lambda x: x * in_a_thread(square, x)):
            with pytest.raises(TypeError):
                derivative(f)(three)
        handed = lambda x: x * in_a_thread(contextvars.copy_context().run, square, x)
        looked_at = lambda x: [in_a_thread(square, x), x * x][1]
        assert [float(derivative(f)(three)) for f in (handed, looked_at)] == [27, 6]


@clause("GRAD-22", "GRAD-8")
def test_a_thread_drops_no_gradient_in_silence(jax):
    with pytest.raises(TypeError):
        jax.grad(lambda x: x * in_a_thread(np.asarray, x))(3.0)
    with pytest.raises(TypeError):
        jax.jit(jax.grad(lambda x: x * in_a_thread(lambda: x * x)))(3.0)


@clause("GRAD-6")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [3, 40])
def test_contributions_of_parts_add(jax, jnp, rows, dtype):
    def f(x):
        by_slices = sum(i * x[i].sum() + x[::-1, 1][i] for i in range(rows))
        return by_slices + x.sum() + sum(x[jnp.asarray([i, 0])][:, 0].sum() for i in range(rows))

    expected = np.arange(rows)[:, None] + np.array([2, 2, 1])
    expected[0, 0] += rows
    for gradient in (jax.grad(f), jax.jit(jax.grad(f))):
        assert_identical(gradient(jnp.zeros((rows, 3), dtype)), expected.astype(jnp.dtype(dtype)))
