"""A program under `refnn run`. The values are those of JAX 0.10.2 and Haiku 0.0.17."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within

NAN = float("nan")
X, TABLE = np.arange(1, 5, dtype=np.float32), np.arange(12, dtype=np.float32).reshape(3, 4)
OUTSIDE = np.array([7, -7, -1], np.int32)


@pytest.fixture(autouse=True)
def in_the_dialect(compat):
    with compat.dialect():
        yield


@pytest.fixture
def jax(compat):
    return compat.imported("jax")


@pytest.fixture
def jnp(compat):
    return compat.imported("jax.numpy")


@pytest.fixture
def lax(compat):
    return compat.imported("jax.lax")


@pytest.fixture
def hk(compat):
    return compat.imported("haiku")


@pytest.fixture
def key(compat):
    return compat.imported("jax.random").PRNGKey(0)


@pytest.fixture
def checkify(compat):
    return compat.imported("jax.experimental.checkify")


def floats(*values):
    return np.array(values, np.float32)


READS = {
    "x[i]": [4, 1, 4],
    "x.at[i].get(fill_value=9)": [4, 1, 4],
    "jnp.stack([x[7], x[-7], x[i[0]]])": [4, 1, 4],
    "jax.vmap(lambda j: x[j])(i)": [4, 1, 4],
    "jnp.take(x, i)": [NAN, NAN, 4],
    "jnp.take_along_axis(x, i, 0)": [NAN, NAN, 4],
}
WRITES = {
    "x.at[i].set(9)": [1, 2, 3, 9],
    "x.at[i].add(9)": [1, 2, 3, 13],
    "x.at[i].multiply(9)": [1, 2, 3, 36],
    "x.at[i].min(0)": [1, 2, 3, 0],
    "x.at[7].set(9)": [1, 2, 3, 4],
    "jax.grad(lambda v: x.at[i].set(v).sum())(x[:3])": [0, 0, 1],
}
GRADIENTS = {
    "jax.grad(lambda x: x[i].sum())(x)": [0, 0, 0, 1],
    "jax.grad(lambda x: x[i[0]] + x[-7])(x)": [1, 0, 0, 1],
    "jax.grad(lambda x: x.at[i].get(mode='clip').sum())(x)": [1, 0, 0, 2],
    "jax.jvp(lambda x: x[i], (x,), (10 * x,))[1]": [40, 10, 40],
}
INDEXING = [
    pytest.param(text, expected, id=text, marks=clause(id))
    for id, table in {"DIA-1": READS, "DIA-2": WRITES, "DIA-3": GRADIENTS}.items()
    for text, expected in table.items()
]


@pytest.mark.parametrize(("text", "expected"), INDEXING)
def test_an_index_outside(jax, jnp, text, expected):
    function = eval(f"lambda x, i: {text}", {"jax": jax, "jnp": jnp})
    for run in (function, jax.jit(function)):
        assert_identical(run(jnp.array(X), jnp.array(OUTSIDE)), floats(*expected))


@clause("DIA-4")
@pytest.mark.parametrize(
    ("style", "rows"), [("ARRAY_INDEX", [5, 9, 9, 1]), ("ONE_HOT", [5, 0, 0, 0])]
)
def test_a_padding_id(hk, jnp, style, rows):
    ids = jnp.array([1, 3, -1, -9])
    model = hk.transform(lambda: hk.Embed(embedding_matrix=TABLE, lookup_style=style)(ids))
    assert_identical(model.apply(model.init(None), None)[:, 1], floats(*rows))


@clause("DIA-4")
def test_a_label_of_minus_100(jax, jnp, optax):
    labels = jnp.array([1, -100])
    losses = lambda logits: optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    masked = jax.grad(lambda logits: jnp.where(labels >= 0, losses(logits), 0).sum())
    logits = jnp.zeros((2, 4))
    assert_within(losses(logits), [np.log(4), NAN], 1e-6)
    assert_within(masked(logits), [[0.25, -0.75, 0.25, 0.25], [0, 0, 0, 0]], 1e-6)
    assert_within(jax.grad(lambda x: losses(x).sum())(logits)[1], [0.25] * 4, 1e-6)


@clause("DIA-5")
def test_weights_that_are_asked_for_in_64_bits(compat, hk, jnp, key):
    init = compat.imported("haiku.initializers").TruncatedNormal()
    linear = hk.transform(lambda: hk.Linear(2)(jnp.zeros((1, 3), np.float64))).init(key)["linear"]
    own = hk.transform(lambda: hk.get_parameter("w", (2,), np.float64, init)).init(key)["~"]
    assert linear["w"].dtype == own["w"].dtype == np.float32
    assert_within(linear["w"][0], [-1.088329, -0.993204], 2e-6)
    assert_within(own["w"], [-1.885042, -1.72028], 2e-6)


@clause("DIA-5")
def test_arrays_that_are_asked_for_in_64_bits(compat, jax, jnp, key):
    drawn = compat.imported("jax.random").randint(key, (4,), 0, 10, np.int64)
    assert_identical(drawn, np.int32([9, 0, 2, 3]))
    made = lambda: [jnp.array(X).astype("float64"), jnp.float64(1), jnp.asarray([1], np.float64)]
    assert [x.dtype for x in made()] == [np.float32] * 3
    with jax.enable_x64(True):
        assert [x.dtype for x in made()] == [np.float64] * 3
    assert jax.ShapeDtypeStruct((), np.float64).dtype == jnp.finfo(jnp.float64).dtype == np.float64


@clause("DIA-6")
@pytest.mark.parametrize("text", ["x[7]", "x[i]", "jnp.take(x, i)", "x.at[i].set(0)"])
def test_strict_keeps_the_index_checks(compat, jnp, backend, text):
    with compat.dialect(strict=True):
        assert jnp.zeros(1, np.float64).dtype == np.float32
        with pytest.raises(IndexError):
            np.asarray(eval(text, {"jnp": jnp, "x": jnp.array(X), "i": OUTSIDE}))


UNTOUCHED, AFTER_RESERVE = [4146024105, 2718843009], [1353695780, 2116000888]
CONTROL = {
    "lax.cond(True, lambda: 1, lambda: 2)": UNTOUCHED,
    "lax.switch(0, [lambda: 1, lambda: 2])": UNTOUCHED,
    "lax.scan(lambda c, x: (c, x), 0, X)": UNTOUCHED,
    "lax.map(lambda x: x, X)": UNTOUCHED,
    "lax.fori_loop(0, 3, lambda i, x: x, 0)": UNTOUCHED,
    "lax.while_loop(lambda x: x < 3, lambda x: x + 1, 0)": UNTOUCHED,
    "hk.cond(True, lambda _: 1, lambda _: 2, 0)": AFTER_RESERVE,
    "hk.scan(lambda c, x: (c, x), 0, X)": AFTER_RESERVE,
}


@clause("DIA-7")
@pytest.mark.parametrize("text", CONTROL)
def test_the_keys_after_a_loop_or_a_branch(hk, lax, key, text):
    def model():
        eval(text, {"hk": hk, "lax": lax, "X": X})
        return hk.next_rng_keys(2)[1]

    assert hk.transform(model).apply({}, key).tolist() == CONTROL[text]


@clause("DIA-8")
def test_the_names_after_a_gradient(hk, jax, key):
    def names(grad):
        model = lambda: (grad(lambda x: hk.Linear(1)(x).sum())(X), hk.Linear(1)(X))
        return list(hk.transform(model).init(key))

    assert names(hk.grad) == names(hk.value_and_grad) == ["linear"]
    assert names(jax.grad) == ["linear", "linear_1"]


@clause("DIA-9")
def test_disable_jit_runs_python(jax, jnp, lax):
    with jax.disable_jit():
        assert jax.jit(type)(1.0) is float
        assert lax.cond(True, lambda: "one", lambda: 1 / 0) == "one"
        total, before = lax.scan(lambda c, x: (c + float(x), c), 0.0, jnp.array(X), reverse=True)
        assert (total, before.tolist()) == (10, [9, 7, 4, 0])
        assert lax.fori_loop(0, 3, lambda i, c: c + int(i), 0) == 3
        assert lax.fori_loop(0, 3, lambda i, c: c + i, jnp.int8(0)).dtype == np.int8
        assert lax.while_loop(lambda x: x < 3, lambda x: int(x) + 2, 0) == 4


@clause("DIA-9")
def test_an_unknown_option_raises(jax):
    with pytest.raises(AttributeError):
        jax.config.update("jax_enable_x65", True)


@clause("DIA-10")
def test_shardings_change_no_value(compat, jax, jnp, lax):
    mesh = compat.imported("jax.sharding").Mesh(np.array(jax.devices()[:1]), ("rows",))
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    assert rows.spec == jax.P(("rows",)) != jax.P("rows", None) == jax.P(["rows"], ())
    double = jax.jit(lambda x: 2 * lax.with_sharding_constraint(x, rows), in_shardings=rows)
    assert_identical(double(jax.device_put(X, rows)), 2 * X)
    assert_identical(jnp.ones(2, device=jax.devices()[0]), floats(1, 1))
    assert jnp.tensordot(X, X, 1, out_sharding=None) == 30


@clause("DIA-10")
def test_programs_stay_with_their_function(jax):
    traces = []
    function = lambda x: traces.append(1) or x
    assert [jax.jit(function)(i) for i in range(3)] == [0, 1, 2]
    assert traces == [1]


@pytest.fixture
def logarithm(jnp, checkify):
    def function(x):
        checkify.check(x > 0, "{x} is too small", x=x)
        return jnp.log(x)

    return function


@clause("DIA-11")
def test_a_failed_check_is_a_value(jax, jnp, lax, checkify, logarithm):
    looped = lambda x: lax.scan(lambda c, _: (logarithm(c), None), x, None, 3)[0]
    checked = checkify.checkify
    for function in (checked(jax.jit(looped)), jax.jit(checked(looped))):
        error, result = function(jnp.float32(100))
        assert error.get() is None
        assert_within(result, np.log(np.log(np.log(100))), 1e-6)
        error, _ = function(jnp.float32(1))
        with pytest.raises(ValueError, match=r"0\.0 is too small"):
            error.throw()
    with pytest.raises(ValueError, match="is too small"):
        logarithm(jnp.float32(-1))


@clause("DIA-11")
def test_checks_of_rows(jax, jnp, checkify, logarithm):
    rows = jnp.array([1.0, -1.0, 2.0])
    assert "-1.0 is too small" in checkify.checkify(jax.vmap(logarithm))(rows)[0].get()
    each = jax.vmap(checkify.checkify(logarithm))(rows)[0].get()
    assert each.startswith("at mapped index 1: -1.0 is too small") and "\n" not in each


@clause("DIA-11")
@pytest.mark.parametrize(
    ("kind", "text"), [("nan", "jnp.log(x - 1)"), ("div", "1 / x"), ("index", "jnp.ones(2)[3 - i]")]
)
def test_automatic_checks(jnp, checkify, kind, text):
    function = eval(f"lambda x, i: {text}", {"jnp": jnp})
    checked = checkify.checkify(function, getattr(checkify, f"{kind}_checks"))
    assert kind in checked(jnp.float32(0), jnp.int32(0))[0].get()
    assert checked(jnp.float32(2), jnp.int32(2))[0].get() is None
    assert checkify.checkify(function)(jnp.float32(0), jnp.int32(0))[0].get() is None


@clause("DIA-12")
@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_check_grads_finds_a_wrong_second_derivative(compat, jax, jnp, lax, mode):
    check_grads = compat.imported("jax.test_util").check_grads
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvps(lambda t, _, x: t * lax.stop_gradient(jnp.cos(x)))
    with jax.enable_x64(True):
        x = jnp.arange(1.0, 4.0)
        check_grads(jnp.sin, (x,), 2, [mode])
        check_grads(sine, (x,), 1, [mode])
        with pytest.raises(AssertionError):
            check_grads(sine, (x,), 2, [mode])


# The second column of [[-2, -1, 0], [2, 3, 4]], after three steps on the gradient cos(w).
TRIPLES = {
    "sgd(0.1)": [-1.14849, 3.298744],
    "momentum(exponential_decay(0.1, 2, 0.5), 0.9)": [-1.1891, 3.367495],
    "nesterov(inverse_time_decay(0.1, 2, 0.5, True), 0.9)": [-1.324859, 3.680514],
    "adagrad(polynomial_decay(0.1, 2, 0.01, 2))": [-1.017217, 3.017249],
    "sm3(0.1)": [-1.039573, 3.046328],
    "rmsprop(piecewise_constant([1], [0.1, 0.5]))": [-1.783619, 4.462471],
    "rmsprop_momentum(inverse_time_decay(0.1, 2, 0.5))": [-2.015791, 4.315935],
    "adam(0.1)": [-1.296568, 3.300048],
    "adamax(0.1)": [-1.27486, 3.299344],
}


@clause("DIA-13")
@pytest.mark.parametrize("text", TRIPLES)
def test_three_steps_of_an_example_optimizer(compat, jnp, text):
    module = compat.imported("jax.example_libraries.optimizers")
    init, update, get_params = eval(text, {name: getattr(module, name) for name in dir(module)})
    state = init({"w": jnp.array(TABLE[:2, :3] - 2)})
    for i in range(3):
        state = update(i, {"w": jnp.cos(get_params(state)["w"])}, state)
    assert_within(get_params(state)["w"][:, 1], TRIPLES[text], 1e-5)


@clause("DIA-14")
def test_a_python_int_wraps_around(jax, jnp):
    bits = jnp.array([7, 255], np.uint8)
    assert_identical(bits + 300, np.uint8([51, 43]))
    assert_identical(bits.astype(np.uint32) & ~1, np.uint32([6, 254]))
    assert_identical(jax.jit(lambda n: bits * n)(-1), np.uint8([249, 1]))


# A network, its output's shape, the last element of that output, and the sum of its magnitudes.
STAX = {
    "dense": (
        "Flatten, Dense(3), Tanh, Dropout(0.75), Dense(2), LogSoftmax",
        *((2, 2), -0.221588, 3.252822),
    ),
    "convolution": (
        "Conv(2, (2, 3), (2, 1), 'SAME'), BatchNorm(), Gelu, MaxPool((2, 2))",
        *((2, 1, 3, 2), 0.524989, 14.953953),
    ),
    "transposed": (
        "ConvTranspose(1, (2, 2), (2, 2)), AvgPool((3, 3), (4, 4), 'SAME')",
        *((2, 2, 2, 1), -0.123829, 0.987984),
    ),
    "layout": (
        "GeneralConv(('NCHW', 'OIHW', 'NCHW'), 2, (2, 1)), SumPool((2, 1), spec='NCHW')",
        *((2, 2, 2, 2), 0.393718, 12.387399),
    ),
    "branches": (
        "FanOut(2), parallel(Dense(2), Dropout(0.5)), FanInSum, FanOut(2), FanInConcat(1)",
        *((2, 8, 4, 2), -0.127448, 137.9292),
    ),
    "late": (
        "Relu, shape_dependent(lambda shape: Dense(shape[1]))",
        *((2, 4, 4, 4), -0.047346, 47.861637),
    ),
}


@clause("DIA-15")
@pytest.mark.parametrize("name", STAX)
def test_a_network_of_example_layers(compat, key, name):
    module, (text, shape, last, total) = compat.imported("jax.example_libraries.stax"), STAX[name]
    init, apply = module.serial(*eval(text, {name: getattr(module, name) for name in dir(module)}))
    x = np.sin(np.arange(64, dtype=np.float32)).reshape(2, 4, 4, 2)
    promised, params = init(key, x.shape)
    y = np.asarray(apply(params, x, rng=key))
    assert tuple(promised) == y.shape == shape
    assert_within([y.flat[-1], abs(y).sum() / total], [last, 1], 1e-5)


@clause("DIA-15")
def test_a_batch_of_any_size(compat, key):
    stax = compat.imported("jax.example_libraries.stax")
    init, _ = stax.serial(stax.Conv(2, (2, 2)), stax.Flatten, stax.Dense(3))
    shape, params = init(key, (-1, 4, 4, 1))
    assert shape == (-1, 3) and params[2][0].shape == (18, 3)


@clause("DIA-16")
def test_a_custom_rule_sees_what_was_closed_over(jax):
    def f(w):
        converted, values = jax.closure_convert(lambda x: w * x, 1.0)
        custom = jax.custom_vjp(lambda x, w: converted(x, w))
        custom.defvjp(lambda x, w: (converted(x, w), x), lambda x, g: (None, 10 * x * g))
        return custom(3.0, *values)

    for each in (f, jax.jit(f)):
        assert_within(jax.value_and_grad(each)(2.0), [6, 30], 0)


@pytest.fixture
def odeint(compat):
    return compat.imported("jax.experimental.ode").odeint


@clause("DIA-17")
def test_a_solution_and_its_gradients(jax, odeint):
    def solve(y0, t, a, b):  # y0 * exp(a * b * (t**2 - t0**2) / 2)
        return odeint(lambda y, t, a: {"y": a * b * t * y["y"]}, {"y": y0}, t, a)["y"].sum()

    y0, t, a, b = 2.0, floats(0.5, 1, 2), -0.5, 3.0
    half = (t**2 - t[0] ** 2) / 2
    y = y0 * np.exp(a * b * half)
    dt = a * b * t * [-y[1:].sum(), *y[1:]]
    value, found = jax.jit(jax.value_and_grad(solve, (0, 1, 2, 3)))(y0, t, a, b)
    expected = [y.sum(), y.sum() / y0, *dt, b * half @ y, a * half @ y]
    assert_within(np.hstack([value, *found]), expected, 2e-5)


@clause("DIA-17")
def test_the_gradient_of_a_solution_at_rest(jax, odeint):
    gradient = jax.grad(lambda y0: odeint(lambda y, t: -y, y0, floats(0, 5))[1])(0.0)
    assert_within(gradient, np.exp(-5), 1e-6)


@clause("DIA-18")
def test_a_time_that_is_not_reached(odeint):
    def square(y, t):  # 1 / (1 - t)
        return y * y

    assert_within(odeint(square, 1.0, floats(0, -1, 0.5)), [1, 0.5, 2], 1e-5)
    assert np.isnan(odeint(square, 1.0, floats(0, 0.5), mxstep=2)[1])
    assert np.isnan(odeint(square, 1.0, floats(0, 2), rtol=1e-2)[1])


@clause("DIA-19")
@pytest.mark.parametrize("module", ["jax.lax", "haiku"])
def test_a_function_as_an_operand(compat, jax, hk, module):
    cond, function = compat.imported(module).cond, jax.tree_util.Partial(lambda x: x + 1)

    def both():
        new = cond(True, lambda x, g: g(x), lambda x, g: x, 1.0, function)
        return new, cond(False, 1.0, function, 5.0, lambda y: -y)

    assert_within(hk.transform(both).apply({}, None), [2, -5], 0)
