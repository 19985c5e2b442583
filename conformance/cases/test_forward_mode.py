"""Cases for the forward mode and the Jacobians of spec/gradients.md. All values are exact."""

import functools

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical

MODES = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])


def f32(values):
    return np.asarray(values, np.float32)


def slope(jax, f):
    return lambda x: jax.jvp(f, (x,), (np.float32(1),))[1]


def fourth_powers(jax):
    """x**4 at x = 2, by each kind of control flow."""
    lax, one = jax.lax, np.float32(1)
    return {
        "scan": lambda x: lax.scan(lambda y, _: (y * x, y), one, None, 5)[1][-1],
        "rows": lambda x: lax.scan(lambda y, a: (y * a, None), x, x * f32([1, 1, 1]))[0],
        "while": lambda x: lax.while_loop(lambda y: y < 10, lambda y: y * x, one),
        "fori": lambda x: lax.fori_loop(0, (2 * x).astype("int32"), lambda _, y: y * x, one),
        "cond": lambda x: lax.cond(x > 0, lambda: x * x * x * x, lambda: one),
        "switch": lambda x: lax.switch(1, [lambda y: y, lambda y: y * x * y], x * x) / x,
        "remat": jax.remat(lambda x: x * x * x * x),
    }


@clause("GRAD-18")
@MODES
@pytest.mark.parametrize("kind", ["scan", "rows", "while", "fori", "cond", "switch", "remat"])
def test_jvp_passes_through(jax, kind, compiled):
    f, wrap, two = fourth_powers(jax)[kind], jax.jit if compiled else lambda f: f, np.float32(2)
    assert [float(v) for v in wrap(lambda x: jax.jvp(f, (x,), (x,)))(two)] == [16, 64]
    assert float(wrap(slope(jax, slope(jax, f)))(two)) == 48
    assert wrap(jax.vmap(slope(jax, f)))(f32([2, 2])).tolist() == [32, 32]


@clause("GRAD-18")
def test_a_carry_that_does_not_move_adds_no_nan(jax, jnp):
    def f(x):
        step = lambda carry, _: ((carry[0] + jnp.sqrt(carry[1]), carry[1]), None)
        return jax.lax.scan(step, (x, np.float32(0)), None, 3)[0][0]

    assert float(slope(jax, f)(np.float32(1))) == 1


def doubled_slope(jax):
    """x * x, with a rule that claims the derivative 4x."""

    @jax.custom_jvp
    def square(x):
        return x * x

    square.defjvp(lambda xs, ts: (square(*xs), 4 * xs[0] * ts[0]))
    return square


@clause("GRAD-19")
@pytest.mark.parametrize("inside", ["nothing", "jit", "remat", "vmap", "scan", "cond"])
def test_a_custom_jvp_serves_both_modes(jax, inside):
    square, three = doubled_slope(jax), np.float32(3)
    f = {
        "nothing": square,
        "jit": jax.jit(square),
        "remat": jax.remat(square),
        "vmap": lambda x: jax.vmap(square)(x * f32([1, 0])).sum(),
        "scan": lambda x: jax.lax.scan(lambda y, _: (square(y), None), x, None, 1)[0],
        "cond": lambda x: jax.lax.cond(x > 0, square, lambda x: x, x),
    }[inside]
    assert [float(g(three)) for g in (f, jax.grad(f), slope(jax, f))] == [9, 12, 12]
    for outer in (jax.grad, functools.partial(slope, jax)):
        assert [float(outer(g)(three)) for g in (jax.grad(f), slope(jax, f))] == [4, 4]


@clause("GRAD-19")
def test_a_custom_jvp_on_trees_with_other_arguments(jax):
    @functools.partial(jax.custom_jvp, nondiff_argnums=[0])
    def f(name, pair, k):
        return {name: pair[0] * pair[1] * k}

    @f.defjvp
    def _(name, primals, tangents):
        (of_a, of_b), _ = tangents
        return f(name, *primals), {name: 10 * of_a + 100 * of_b}

    loss = lambda a, b: f("y", (a, b), k=2)["y"]
    assert [float(g) for g in jax.grad(loss, (0, 1))(2.0, 3.0)] == [10, 100]
    assert float(slope(jax, lambda a: loss(a, 3.0))(np.float32(2))) == 10


@clause("GRAD-19")
def test_a_rule_for_each_argument(jax):
    f = jax.custom_jvp(lambda x, y, z: x * y * z)
    f.defjvps(lambda t, out, x, y, z: t * out, None, lambda t, out, x, y, z: t * y)
    assert [float(g) for g in jax.grad(f, (0, 1, 2))(2.0, 3.0, 4.0)] == [24, 0, 3]


@clause("GRAD-19")
@pytest.mark.parametrize(
    "rule", [lambda xs, ts: xs[0], lambda xs, ts: (xs[0], f32([1, 1]) * ts[0])]
)
def test_a_rule_must_return_the_output_and_a_tangent_like_it(jax, rule):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(rule)
    with pytest.raises(TypeError):
        jax.jvp(f, (1.0,), (1.0,))


@clause("GRAD-10")
def test_jvp_lets_a_custom_vjp_pass_if_no_result_needs_it(jax):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (square(x), x), lambda x, g: (4 * x * g,))
    assert float(slope(jax, jax.grad(square))(np.float32(3))) == 4


@clause("GRAD-20")
@MODES
@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
def test_a_jacobian_nests_the_argument_in_the_output(jax, name, compiled):
    def f(scale, p):
        return {"outer": scale * p["a"][:, None] * p["b"], "sum": p["b"].sum()}, "aux"

    p, wrap = {"a": f32([1, 2]), "b": f32([3, 4, 5])}, jax.jit if compiled else lambda f: f
    jacobian = getattr(jax, name)(lambda *args: (f(*args)[0], args[0]), (0, 1), has_aux=True)
    found, aux = wrap(jacobian)(np.float32(2), p)
    expected = {
        "outer": (
            np.outer(p["a"], p["b"]),
            {
                "a": f32(2 * np.einsum("ik,j->ijk", np.eye(2), p["b"])),
                "b": f32(2 * np.einsum("i,jk->ijk", p["a"], np.eye(3))),
            },
        ),
        "sum": (f32(0), {"a": f32([0, 0]), "b": f32([1, 1, 1])}),
    }
    jax.tree.map(assert_identical, found, expected)
    assert float(aux) == 2


@clause("GRAD-20")
def test_a_block_has_the_dtype_of_the_output_or_of_the_argument(jax):
    f, x = lambda x: 2 * x.astype("float16"), f32([1])
    assert_identical(jax.jacfwd(f)(x), np.float16([[2]]))
    assert_identical(jax.jacrev(f)(x), f32([[2]]))


@clause("GRAD-20")
@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])
def test_a_jacobian_runs_python_once_on_real_values(jax, name):
    calls = []

    def f(x):
        calls.append(x)
        return x[0] ** 2 * x[1] if x[0] > 0 else -x[0]

    expected = f32([[6, 4], [4, 0]] if name == "hessian" else [12, 4])
    assert_identical(getattr(jax, name)(f)(f32([2, 3])), expected)
    assert len(calls) == 1
    with pytest.raises(TypeError):
        getattr(jax, name)(f)(np.int32([2, 3]))


@clause("GRAD-20")
@MODES
@pytest.mark.parametrize("kind", ["scan", "rows", "while", "fori", "cond", "switch", "remat"])
def test_a_hessian_passes_through(jax, kind, compiled):
    f, wrap = fourth_powers(jax)[kind], jax.jit if compiled else lambda f: f
    found = wrap(jax.hessian(lambda x: f(x[0]) * x[1]))(f32([2, 3]))
    assert_identical(found, f32([[144, 32], [32, 0]]))


@clause("GRAD-21")
def test_linearize(jax):
    calls = []

    def f(x, y):
        calls.append(x)
        return {"z": fourth_powers(jax)["scan"](x) * y}, y

    output, forward, aux = jax.linearize(f, np.float32(2), np.float32(3), has_aux=True)
    one, zero = np.float32(1), np.float32(0)
    assert [float(v) for v in (output["z"], aux)] == [48, 3]
    assert [float(forward(*ts)["z"]) for ts in [(one, zero), (zero, one)]] == [96, 16]
    assert jax.jit(jax.vmap(forward))(f32([1, 2]), f32([0, 1]))["z"].tolist() == [96, 208]
    assert len(calls) == 1
    with pytest.raises((TypeError, ValueError)):
        forward(f32([1, 1]), one)


@clause("GRAD-19")
@MODES
def test_a_linear_function_may_be_its_own_rule(jax, compiled):
    double, wrap = jax.custom_jvp(lambda x: 2 * x), jax.jit if compiled else lambda f: f
    double.defjvp(lambda xs, ts: (double(*xs), double(*ts)))
    f = lambda x: double(x[0]) * x[1]
    assert wrap(jax.grad(f))(f32([2, 3])).tolist() == [6, 4]
    assert wrap(jax.jacrev(jax.jacfwd(f)))(f32([2, 3])).tolist() == [[0, 2], [2, 0]]


@clause("GRAD-19")
@MODES
def test_a_rule_may_carry_values_and_tangents_through_one_loop(jax, compiled):
    power = jax.custom_jvp(lambda x: x**4)

    @power.defjvp
    def _(xs, ts):
        step = lambda carry, _: ((carry[0] * xs[0], carry[1] * xs[0] + carry[0] * ts[0]), None)
        return jax.lax.scan(step, (xs[0], ts[0]), None, 3)[0]

    both = (jax.jit if compiled else lambda f: f)(jax.value_and_grad(power))
    assert [float(v) for v in both(np.float32(2))] == [16, 32]


@clause("GRAD-19")
@pytest.mark.parametrize("kind", ["clip", "square", "while", "in a scan"])
def test_reverse_mode_refuses_a_rule_that_is_not_linear(jax, kind):
    use = {
        "clip": lambda t: t.clip(-1, 1),
        "square": lambda t: t * t,
        "while": lambda t: jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, t),
        "in a scan": lambda t: jax.lax.scan(lambda y, _: (y * t, None), np.float32(1), None, 2)[0],
    }[kind]
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (xs[0], use(ts[0])))
    with pytest.raises((TypeError, ValueError, NotImplementedError, AssertionError)):
        jax.grad(f)(np.float32(2))


@clause("GRAD-19", "FLOW-17")
def test_an_unused_output_of_a_mapped_rule_adds_no_nan(jax, jnp):
    f = jax.custom_jvp(lambda x: (2 * x, jnp.sqrt(x)))
    f.defjvp(lambda xs, ts: (f(*xs), (2 * ts[0], ts[0] / (2 * jnp.sqrt(xs[0])))))
    assert jax.grad(lambda x: jax.vmap(f)(x)[0].sum())(f32([0, 1])).tolist() == [2, 2]


@clause("GRAD-21")
def test_linearize_leaves_the_values_of_a_loop_concrete(jax):
    def f(x):
        y = fourth_powers(jax)["while"](x)
        return y if y > 0 else -y

    assert float(jax.linearize(f, np.float32(2))[1](np.float32(1))) == 32


@clause("GRAD-19")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_rule_takes_a_python_number_beside_any_float(jax, jnp, dtype):
    f = jax.custom_jvp(lambda x, k: x * k)
    f.defjvp(lambda xs, ts: (f(*xs), ts[0] * xs[1] + ts[1] * xs[0]))
    assert float(jax.grad(f)(jnp.ones((), dtype), 2.0)) == 2
