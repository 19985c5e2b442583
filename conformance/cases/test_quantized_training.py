"""Cases for spec/quantization.md: constraints, flips and optimizers."""

import numpy as np
import pytest

from refnn.conformance import vectors
from refnn.conformance.cases.fixtures import quantized as quantized
from refnn.conformance.cases.quantizers import BOPS, label
from refnn.conformance.cases.readings import holds
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within


@pytest.fixture(autouse=True)
def scope_of_its_own(variables):
    """A framework whose scope outlasts an exception would let one failure spoil other cases."""
    with variables.quantized_scope(False):
        yield


@clause("QUANT-19")
def test_weight_clip(variables, quantized, quant, optax, jnp):
    holds(quant.WeightClip(0.5)(jnp.asarray([-1.0, 0.25, 3.0])), [-0.5, 0.25, 0.5])
    x = quantized([-0.75, 0.75], quant.SteSign(), constraint=quant.WeightClip())
    with variables.quantized_scope(True):
        optax.SGD(0.5).minimize(lambda: x + 0.0, [x])
    holds(x, [-1, 0.25])


@clause("QUANT-20")
@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "jit"])
def test_flip_ratio(quant, jax, jnp, jitted):
    flips = quant.FlipRatio()

    def update(values):
        flips.update_state(values)

    update = jax.jit(update) if jitted else update
    for _ in range(2):
        for values, expected in [([1.0, 1.0], 0), ([2.0, 2.0], 1), ([1.0, 2.5], 0.75)]:
            update(jnp.asarray(values))
            holds(flips.result(), expected)
        flips.reset_state()
        holds(flips.result(), 0)


@clause("QUANT-20")
def test_flips_in_another_dtype(quant, jnp):
    flips = quant.FlipRatio(values_dtype="float32")
    flips.update_state(jnp.asarray([0.25, 1.0]))
    holds(flips(jnp.asarray([0.5, 1.0])), 0.5)


@clause("QUANT-21")
def test_the_flipping_rule(variables, optax, jnp):
    w = variables.Variable([1, 1, -1, 1, -1, 0.3, 0])
    gradient = jnp.asarray([1, -1, -1, 0.5, -0.5, 0.1, 1])
    optax.Bop(threshold=0.25, gamma=0.5).apply_gradients([(gradient, w)])
    holds(w, [-1, 1, 1, 1, 1, 1, 1])


@clause("QUANT-21")
@pytest.mark.parametrize("row", BOPS, ids=[label(*row) for row in BOPS])
def test_bop_takes_the_recorded_steps(optax, jax, jnp, row):
    recorded = vectors.load("quantization")
    bop, w = optax.bop(**row[1]), jnp.asarray(recorded["weights"])
    state, update = bop.init(w), jax.jit(bop.update)
    for gradient, (weights, m) in zip(recorded["gradients"], recorded[label(*row)], strict=True):
        updates, state = update(jnp.asarray(gradient), state, w)
        w = optax.apply_updates(w, updates)
        holds(w, weights)
        assert_within(state.m, m, 1e-6 * np.abs(m).max())


@clause("QUANT-21")
@pytest.mark.parametrize("row", BOPS, ids=[label(*row) for row in BOPS])
def test_the_object_takes_the_recorded_steps(variables, optax, jnp, row):
    recorded = vectors.load("quantization")
    bop, w = optax.Bop(**row[1]), variables.Variable(recorded["weights"])
    for gradient, (weights, _) in zip(recorded["gradients"], recorded[label(*row)], strict=True):
        bop.apply_gradients([(jnp.asarray(gradient), w)])
        holds(w, weights)


@clause("QUANT-21")
def test_the_average_of_float16_weights_is_wider(variables, optax, jnp):
    w = variables.Variable([1.0], dtype=np.float16)  # float16 would lose gamma * gradient
    optax.Bop(threshold=1e-9, gamma=1e-4).apply_gradients([(jnp.asarray([1e-4], np.float16), w)])
    holds(w, [-1], np.float16)


@clause("QUANT-21")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_any_weight_lands_exactly(optax, jnp, rng, dtype):
    w = jnp.asarray(rng.uniform(0.01, 3, 300) * rng.choice([-1, 1], 300), dtype)
    signs, bop = np.sign(np.asarray(w)), optax.bop(threshold=1e-9, gamma=1e-4)
    for push in (-1, 1):  # float16 would lose both gamma * gradient and the threshold
        updates, _ = bop.update(push * 1e-2 * jnp.sign(w), bop.init(w), w)
        holds(optax.apply_updates(w, updates), -push * signs, w.dtype)


@clause("QUANT-21")
def test_bop_with_schedules_beside_another_optimizer(optax, jax, jnp):
    def matrices(wanted):
        return lambda params: jax.tree.map(lambda p: (p.ndim == 2) == wanted, params)

    bop = optax.bop(optax.linear_schedule(4.0, 0.0, 2), optax.linear_schedule(0.0, 1.0, 1))
    both = optax.chain(
        optax.masked(bop, matrices(True)), optax.masked(optax.sgd(0.25), matrices(False))
    )
    params = {"w": jnp.ones((1, 2)), "b": jnp.zeros(1)}
    state = both.init(params)
    for expected in ([1, 1], [-1, 1], [-1, -1]):
        gradients = {"w": jnp.asarray([[5.0, 1.0]]), "b": jnp.ones(1)}
        updates, state = both.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        holds(params["w"], [expected])
    holds(params["b"], [-0.75])


@clause("QUANT-22")
def test_bop_takes_one_bit_variables_only(variables, quantized, quant, optax, jnp):
    weights = [
        quantized(1.0, quant.NoOp(precision=1), name="marked"),
        quantized(1.0, quant.SteSign(), name="signed"),
        quantized(1.0, quant.SteTern(), name="ternary"),
        variables.Variable(1.0, name="plain"),
    ]
    binary = (optax.Bop.is_binary_variable, optax.Bop())
    optimizer = optax.CaseOptimizer(binary, default_optimizer=optax.SGD(0.25))
    optimizer.apply_gradients([(jnp.asarray(1.0), w) for w in weights])
    assert [float(w.numpy()) for w in weights] == [-1, -1, 0.75, 0.75]


@clause("QUANT-22")
def test_a_variable_without_a_case(quantized, optax, jnp):
    w, b = quantized(1.0, precision=1, name="w"), quantized(1.0, name="b")
    optimizer = optax.CaseOptimizer((optax.Bop.is_binary_variable, optax.Bop()))
    with pytest.warns(UserWarning, match="default_optimizer"):
        optimizer.apply_gradients([(jnp.asarray(1.0), w), (jnp.asarray(1.0), b)])
    holds(w, -1)
    holds(b, 1)


@clause("QUANT-22")
@pytest.mark.parametrize("second", [True, False], ids=["claimed twice", "claims none"])
def test_predicates_that_do_not_fit(variables, optax, jnp, second):
    w = variables.Variable(1.0)
    cases = (lambda v: True, optax.SGD(1.0)), (lambda v: second, optax.SGD(1.0))
    with pytest.raises(ValueError):
        optax.CaseOptimizer(*cases).apply_gradients([(jnp.asarray(1.0), w)])
    holds(w, 1)


@clause("QUANT-22")
def test_cases_of_the_wrong_type(optax):
    for case, default in [
        ((False, optax.Bop()), None),
        ((bool, 1), None),
        ((bool, optax.Bop()), 1),
    ]:
        with pytest.raises(TypeError):
            optax.CaseOptimizer(case, default_optimizer=default)


@clause("QUANT-23")
def test_the_cases_count_as_one(variables, optax, jnp):
    parts = optax.SGD(1.0), optax.SGD(1.0)
    w, b = variables.Variable(1.0), variables.Variable(1.0)
    cases = optax.CaseOptimizer((lambda v: v is w, parts[0]), default_optimizer=parts[1])
    for _ in range(2):
        cases.apply_gradients([(jnp.asarray(1.0), w), (jnp.asarray(1.0), b)])
    assert [int(each.iterations) for each in (cases, *parts)] == [2] * 3


@clause("QUANT-23")
@pytest.mark.parametrize("overflowing", ["w", "b"])
def test_no_case_moves_after_an_overflow(quantized, optax, mixed_precision, jnp, overflowing):
    weights = {"w": quantized(1.0, precision=1, name="w"), "b": quantized(1.0, name="b")}
    binary = (optax.Bop.is_binary_variable, optax.Bop())
    cases = optax.CaseOptimizer(binary, default_optimizer=optax.SGD(0.25))
    optimizer = mixed_precision.LossScaleOptimizer(cases)
    for slopes, expected in [({overflowing: np.inf}, [1, 1]), ({}, [-1, 0.75])]:
        optimizer.apply_gradients([(jnp.asarray(slopes.get(n, 1.0)), weights[n]) for n in "wb"])
        assert [float(v.numpy()) for v in weights.values()] == expected


@pytest.fixture
def trainee(variables, quantized, quant, optax, mixed_precision):
    """Makes a binary kernel, a bias, their optimizer, and a step on the summed loss of a batch."""

    def make():
        w, b = quantized(np.ones((4, 3), np.float32), quant.NoOp(1)), variables.Variable([0.0] * 3)
        bop = optax.Bop(0.125, optax.linear_schedule(0.5, 0.125, 6))
        cases = optax.CaseOptimizer(
            (optax.Bop.is_binary_variable, bop), default_optimizer=optax.Adam(0.125)
        )
        optimizer = mixed_precision.LossScaleOptimizer(cases)

        def step(x):
            with variables.quantized_scope(True):
                optimizer.minimize(lambda: ((x @ w + b) ** 2).sum(), [w, b])

        return {"w": w, "b": b, "optimizer": optimizer}, step

    return make


def snapshot(parts):
    found = {"w": parts["w"], "b": parts["b"], **parts["optimizer"].state_variables()}
    return {name: np.asarray(variable) for name, variable in found.items()}


@clause("QUANT-23")
@pytest.mark.parametrize("overflowing", ["w", "b"])
def test_one_overflow_skips_every_case(trainee, jnp, overflowing):
    parts, step = trainee()
    step(jnp.ones((2, 4)))
    before, optimizer = snapshot(parts), parts["optimizer"]
    optimizer.apply_gradients(
        (jnp.full(parts[n].shape, np.inf if n == overflowing else -1e3), parts[n]) for n in "wb"
    )
    changed = {name for name, x in snapshot(parts).items() if (x != before[name]).any()}
    assert {name.split("/")[0] for name in changed} == {"iterations", "loss_scale"}
    counters = [optimizer, optimizer.inner_optimizer, *optimizer.inner_optimizer.optimizers]
    assert [int(each.iterations) for each in counters] == [2] * 4


@clause("QUANT-23")
@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "jit"])
def test_replicas_take_the_same_steps(trainee, distribute, jax, jnp, rng, jitted):
    strategy = distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    alone, step = trainee()
    with strategy.scope():
        together, replica_step = trainee()

    def shared_step(x):
        strategy.run(replica_step, (strategy.split(x),))

    shared_step = jax.jit(shared_step) if jitted else shared_step
    for x in jnp.asarray(rng.normal(size=(3, 4, 4)), "float32"):
        step(x)
        shared_step(x)
    found = snapshot(together)
    for name, expected in snapshot(alone).items():
        assert_within(found[name], expected, 1e-4 * np.abs(expected).max(), name)
    assert (found["w"] == -1).any()


@clause("QUANT-23", "QUANT-8")
@pytest.mark.parametrize("built", [False, True], ids=["fresh", "built"])
def test_resuming_is_identical(trainee, variables, checkpoint, jax, jnp, rng, tmp_path, built):
    batches = jnp.asarray(rng.normal(size=(6, 2, 4)), "float32")
    (first, step), (second, resumed_step) = trainee(), trainee()
    step, resumed_step = jax.jit(step), jax.jit(resumed_step)
    for x in batches[:3]:
        step(x)
    with variables.quantized_scope(True):
        path = checkpoint.Checkpoint(**first).save(tmp_path / "run")
    if built:
        resumed_step(batches[0])
    status = checkpoint.Checkpoint(**second).restore(path)
    for x in batches[3:]:
        step(x)
        resumed_step(x)
    status.assert_consumed()
    found = snapshot(second)
    for name, expected in snapshot(first).items():
        assert_identical(found[name], expected, name)
