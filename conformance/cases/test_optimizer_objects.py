"""Cases for the clauses of spec/optimizers.md on optimizer objects."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


@pytest.fixture(params=["eager", "jit"])
def stage(request, jax):
    return jax.jit if request.param == "jit" else lambda function: function


def values(*variables):
    return [v.numpy().tolist() for v in variables]


@clause("OPT-18")
def test_steps_with_momentum(optax, variables, jnp, stage):
    w, optimizer = variables.Variable([1.0, 2.0]), optax.SGD(0.5, momentum=0.5)

    @stage
    def step(gradient):
        optimizer.apply_gradients(zip([gradient], [w]))

    for expected in ([0, 0], [-1.5, -3], [-3.25, -6.5]):
        step(jnp.asarray([2.0, 4.0]))
        assert values(w) == [expected]
    assert values(optimizer.iterations) == [3]


@clause("OPT-18")
@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("SGD", (0.1, 0.9, True, np.float16), {}),
        ("Adam", (0.1,), {}),
        ("Adam", (lambda count: 0.1 / (1 + count), 0.8, 0.9, 1e-3, 1e-4), {"nesterov": True}),
        ("RMSprop", (0.1,), {}),
        ("RMSprop", (0.1, 0.8, 1e-3, 1.0, False, True, 0.5, True, True), {}),
    ],
)
def test_objects_do_what_functions_do(optax, variables, jnp, rng, name, args, kwargs):
    function = getattr(optax, name.lower())(*args, **kwargs)
    optimizers = getattr(optax, name)(*args, **kwargs), optax.Optimizer(function)
    params = jnp.asarray(rng.normal(size=5))
    state, weights = function.init(params), [variables.Variable(params) for _ in optimizers]
    for gradient in jnp.asarray(rng.normal(size=(3, 5))):
        updates, state = function.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        for optimizer, w in zip(optimizers, weights):
            optimizer.apply_gradients([(gradient, w)])
            assert_identical(w, params)


@clause("OPT-19")
@pytest.mark.parametrize("lazily", [False, True])
def test_minimize(optax, variables, stage, lazily):
    x, y, optimizer = variables.Variable(1.0), variables.Variable(2.0), optax.SGD(0.25)

    @stage
    def step():
        optimizer.minimize(lambda: x * x + y, var_list=(lambda: [x, y]) if lazily else [x, y])

    step()
    step()
    assert values(x, y) == [0.25, 1.5]


@clause("OPT-19")
def test_minimize_from_a_tape(optax, variables):
    x, optimizer = variables.Variable(1.0), optax.SGD(0.25)
    with variables.GradientTape() as tape:
        loss = x * x
    with pytest.raises(ValueError):
        optimizer.minimize(loss, [x])
    optimizer.minimize(loss, [x], tape=tape)
    assert values(x) == [0.5]


@clause("OPT-20")
def test_none_is_skipped(optax, variables, jnp, stage):
    x, y, optimizer = variables.Variable(0.0), variables.Variable(0.0), optax.SGD(1.0, momentum=0.5)

    @stage
    def step(gradients):
        optimizer.apply_gradients(zip(gradients, [x, y]))

    one = jnp.asarray(1.0)
    for gradients in ([one, None], [one, one], [one, None], [None, one]):
        step(gradients)
    assert values(x, y) == [-(1 + 1.5 + 1.75), -(1 + 1.5)]
    with pytest.raises(ValueError):
        step([None, None])
    assert values(optimizer.iterations) == [4]


@clause("OPT-21")
def test_sparse_gradient(optax, variables, jnp, stage):
    w, optimizer = variables.Variable([[0.0], [0.0], [0.0]]), optax.SGD(1.0)

    @stage
    def step(rows, indices):
        optimizer.apply_gradients([(variables.IndexedSlices(rows, indices), w)])

    step(jnp.asarray([[1.0], [2.0], [4.0]]), jnp.asarray([2, 0, 2]))
    assert values(w) == [[[-2], [0], [-5]]]


@clause("OPT-21")
def test_momentum_moves_the_rows_that_slices_leave_out(optax, variables, jnp):
    w, optimizer = variables.Variable([0.0, 0.0]), optax.SGD(1.0, momentum=0.5)
    for row in (0, 1):
        slices = variables.IndexedSlices(jnp.asarray([1.0]), jnp.asarray([row]))
        optimizer.apply_gradients([(slices, w)])
    assert values(w) == [[-1.5, -1]]


@clause("OPT-21")
def test_the_gradients_of_a_16_bit_variable_add_up_in_float32(optax, variables, jnp):
    w, many = variables.Variable(np.float16([0])), 2**17
    slices = variables.IndexedSlices(jnp.ones(many, "float16"), jnp.zeros(many, "int32"))
    optax.SGD(1 / many).apply_gradients([(slices, w)])
    assert values(w) == [[-1]]


@clause("OPT-21")
def test_variable_listed_twice(optax, variables, jnp):
    w = variables.Variable(0.0)
    optax.SGD(1.0, momentum=0.5).apply_gradients([(jnp.asarray(1.0), w), (jnp.asarray(2.0), w)])
    assert values(w) == [-3]


@clause("OPT-22")
@pytest.mark.parametrize("around_the_step", [None, "float16"])
def test_step_through_a_view(optax, variables, stage, around_the_step):
    latent, optimizer = variables.Variable(1 + 2.0**-20), optax.SGD(2.0**-15)
    view = variables.create_autocast_variable(latent)

    def loss():
        with variables.enable_auto_cast_variables(np.float16):
            return view * 2

    @stage
    def step():
        with variables.enable_auto_cast_variables(around_the_step):
            optimizer.minimize(loss, [view])

    step()
    assert values(latent) == [1 + 2.0**-20 - 2.0**-14]


@clause("OPT-22")
def test_constraint(optax, variables, jnp, stage):
    w = variables.Variable([1.0, 1.0], constraint=lambda w: jnp.maximum(w, 0.0))
    optimizer = optax.SGD(1.0)
    stage(lambda g: optimizer.apply_gradients([(g, w)]))(jnp.asarray([0.5, 3.0]))
    assert values(w) == [[0.5, 0]]


@clause("OPT-23")
def test_state_is_made_once(optax, variables, jnp):
    x, y, optimizer = variables.Variable(0.0), variables.Variable(0.0), optax.SGD(1.0, momentum=0.5)
    optimizer.apply_gradients([(jnp.asarray(2.0), x), (jnp.asarray(20.0), y)])
    optimizer.apply_gradients([(jnp.asarray(0.0), y), (jnp.asarray(0.0), x)])
    optimizer.apply_gradients([(jnp.asarray(0.0), y)])
    assert values(x, y) == [-3, -35]
    assert optimizer.variables[0] is optimizer.iterations
    assert [v.trainable for v in optimizer.variables] == [False] * 3


@clause("OPT-23")
def test_a_refused_step_changes_nothing(optax, variables, jnp):
    x, y, stranger = (variables.Variable(0.0) for _ in range(3))
    optimizer, one = optax.Adam(1.0), jnp.asarray(1.0)
    optimizer.build([x, y])
    for pair in [(one, stranger), (jnp.ones(2), y)]:
        with pytest.raises(ValueError):
            optimizer.apply_gradients([(one, x), pair])
    assert values(x, y, stranger, *optimizer.variables) == [0] * 9


@clause("OPT-24")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("before", [0, 2])
def test_resuming_is_exact(optax, variables, jnp, stage, rng, built, before):
    def start(params):
        weights, optimizer = variables.from_tree(params), optax.Adam(lambda n: 0.1 / (1 + n))
        loss = lambda: jnp.sum(jnp.sin(weights["a"] * weights["b"]))
        return weights, optimizer, stage(lambda: optimizer.minimize(loss, weights))

    weights, optimizer, step = start({"a": rng.normal(size=3), "b": rng.normal(size=3)})
    if built:
        optimizer.build(weights)
    for _ in range(before):
        step()
    new_weights, new_optimizer, new_step = start(variables.to_tree(weights))
    if built:
        new_optimizer.build([new_weights["b"], new_weights["a"]])
    new_optimizer.restore_later({k: v.numpy() for k, v in optimizer.state_variables().items()})
    for _ in range(3):
        step()
        new_step()
    assert values(*new_weights.values()) == values(*weights.values())
    assert values(*new_optimizer.variables) == values(*optimizer.variables)


@clause("OPT-24")
def test_state_that_does_not_fit(optax, variables):
    w, saved, other = variables.Variable(1.0, name="w"), optax.Adam(0.1), optax.RMSprop(0.1)
    saved.build([w])
    state = variables.to_tree(saved.state_variables())
    assert list(state) == ["iterations", "state/0/count", "state/0/mu/w", "state/0/nu/w"]
    other.restore_later(state)
    with pytest.raises(ValueError):
        other.minimize(lambda: w * w, [w])
    assert values(w) == [1]


@clause("OPT-24")
def test_unnamed_variables_keep_their_state_in_any_order(variables, optax):
    def start():
        return variables.Variable(1.0), variables.Variable(1.0), optax.SGD(0.125, momentum=0.5)

    a, b, first = start()
    first.minimize(lambda: a + 100 * b, [a, b])
    a, b, second = start()
    second.restore_later(variables.to_tree(first.state_variables()))
    second.minimize(lambda: a + 100 * b, [b, a])
    assert float(a) == 1 - 0.125 * 1.5


@clause("OPT-18")
def test_a_variable_as_the_learning_rate_is_read_at_every_step(variables, optax, jax):
    rate, w = variables.Variable(0.5), variables.Variable(1.0)
    optimizer = optax.SGD(rate)
    step = jax.jit(lambda: optimizer.minimize(lambda: w + 0, [w]))
    for value in (0.25, 0.0, 0.125):
        rate.assign(value)
        step()
    assert float(w) == 0.625
    with pytest.raises(AttributeError):
        optimizer.learning_rate = 0.0
