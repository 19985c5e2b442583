"""Cases for spec/loss_scaling.md."""

import warnings

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within

F16, F32 = np.float16, np.float32
INF, NAN = float("inf"), float("nan")

# The first scale, the period, the factor, each step's gradient, and the scale after each.
HISTORIES = [
    (4, 2, 2, [1, 1, 1, INF, NAN, INF, -INF, 1], [4, 8, 8, 4, 2, 1, 1, 1]),
    (4, 2, 2, [1, INF, 1, 1], [4, 2, 2, 4]),
    (4, 2, 4, [1, 1, INF, INF], [4, 16, 4, 1]),
    (0.5, 2, 2, [INF], [1]),
    (2.0**127, 2, 2, [1, 1, 1, INF], [2.0**127, 2.0**127, 2.0**127, 2.0**126]),
]


@pytest.fixture(params=["eager", "jit"])
def run(request, jax):
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture
def half(jnp):
    return lambda x: jnp.astype(jnp.asarray(x), F16)


@pytest.fixture
def strategy(distribute):
    return distribute.MirroredStrategy(["/cpu:1", "/cpu:2"])


def each_replica(strategy, jnp, *values):
    return strategy.experimental_distribute_values_from_function(
        lambda context: jnp.asarray(values[context.replica_id_in_sync_group], F32)
    )


def floats(values):
    return [None if x is None else float(x.numpy()) for x in values]


@clause("SCALE-1")
def test_unscaling_multiplies_by_the_reciprocal(mixed_precision, jnp):
    for kind in (mixed_precision.StaticLossScale, mixed_precision.DynamicLossScale):
        scale, values = kind(jnp.asarray(3, F32)), {"a": jnp.asarray(5, F32), "b": None}
        assert_identical(scale.scale(values)["a"], F32(15))
        assert_identical(scale.unscale(values)["a"], F32(1.6666667))
        assert scale.unscale(values)["b"] is None
        assert scale.scale(jnp.ones(1, F16)).dtype == F32
    assert mixed_precision.StaticLossScale(3.0).scale(jnp.ones(1, F16)).dtype == F16


@clause("SCALE-1")
def test_constant_scales(mixed_precision, jax, jnp, run):
    values, none = [jnp.ones(1)], mixed_precision.NoOpLossScale()
    assert none.scale(values) is none.unscale(values) is values
    for scale, value in [(none, 1), (mixed_precision.StaticLossScale(8.0), 8)]:
        assert jax.tree.leaves(scale) == []
        assert run(lambda scale: scale.adjust(jnp.asarray(False)))(scale).loss_scale == value


@clause("SCALE-2")
@pytest.mark.parametrize(("first", "period", "factor", "gradients", "expected"), HISTORIES)
def test_the_rule_of_a_tree(mixed_precision, jnp, run, first, period, factor, gradients, expected):
    scale = mixed_precision.DynamicLossScale(jnp.asarray(first, F32), period=period, factor=factor)
    step = run(lambda scale, g: scale.adjust(mixed_precision.all_finite(g)))
    for gradient, value in zip(gradients, expected, strict=True):
        scale = step(scale, F32(gradient))
        assert_identical(scale.loss_scale, F32(value))


@clause("SCALE-2", "SCALE-7")
@pytest.mark.parametrize(("first", "period", "factor", "gradients", "expected"), HISTORIES)
def test_the_rule_of_an_object(mixed_precision, run, first, period, factor, gradients, expected):
    scale = mixed_precision.LossScale(first, growth_steps=period, multiplier=factor)
    step = run(lambda g: scale.update([g, None]))
    for gradient, value in zip(gradients, expected, strict=True):
        assert bool(step(F32(gradient))) == np.isfinite(gradient)
        assert_identical(scale(), F32(value))


@clause("SCALE-2", "SCALE-12")
def test_the_rule_of_an_optimizer(mixed_precision, variables, optax, jnp, run):
    first, period, _, gradients, expected = HISTORIES[0]
    w, scale = variables.Variable(0.0), mixed_precision.LossScale(first, growth_steps=period)
    optimizer = mixed_precision.LossScaleOptimizer(optax.SGD(1.0), scale)
    step = run(lambda g: optimizer.minimize(lambda: w * g, [w]))
    for gradient, value, count in zip(gradients, expected, [1, 0, 1, 0, 0, 0, 0, 1], strict=True):
        step(jnp.asarray(gradient, F32))
        assert floats([optimizer.loss_scale, optimizer.dynamic_counter]) == [value, count]
    assert floats([w, optimizer.iterations]) == [-4, 8]


@clause("SCALE-2")
def test_refused_growth_zeroes_the_counter_of_a_tree(mixed_precision, jnp):
    scale = mixed_precision.DynamicLossScale(jnp.asarray(2.0**127), jnp.asarray(1998))
    assert (scale.period, scale.factor, scale.min_loss_scale) == (2000, 2, 1)
    for count in (1999, 0):
        scale = scale.adjust(jnp.asarray(True))
        assert (float(scale.loss_scale), int(scale.counter)) == (2.0**127, count)


@clause("SCALE-3")
def test_all_finite(mixed_precision, jnp):
    for values in ([], [None], {"a": jnp.ones(2), "b": [jnp.arange(2), 1.5, jnp.ones(0)]}):
        assert_identical(mixed_precision.all_finite(values), np.True_)
    for bad in (INF, -INF, NAN):
        assert_identical(mixed_precision.all_finite([1.0, jnp.asarray([0, bad], F16)]), np.False_)


@clause("SCALE-3")
def test_select_tree(mixed_precision, jnp, run):
    a, b = (
        {"w": jnp.full(2, NAN, F32), "n": jnp.arange(1)},
        {"w": jnp.ones(2), "n": jnp.ones(1, int)},
    )
    for pred, expected in [(True, a), (False, b)]:
        found = run(mixed_precision.select_tree)(jnp.asarray(pred), a, b)
        assert_identical(found["w"], expected["w"])
        assert_identical(found["n"], expected["n"])
    for other in (jnp.ones(3), jnp.ones(2, F16)):
        with pytest.raises(TypeError):
            mixed_precision.select_tree(jnp.asarray(True), jnp.ones(2), other)


@clause("SCALE-3")
def test_a_decision_is_one_boolean(mixed_precision, jnp):
    with pytest.raises(AssertionError, match="boolean"):
        mixed_precision.select_tree(jnp.asarray(1), [], [])
    with pytest.raises(AssertionError, match="boolean"):
        mixed_precision.DynamicLossScale(4.0).adjust(jnp.ones(2, bool))


@clause("SCALE-4")
@pytest.mark.parametrize("dtype", [F16, np.int32])
def test_a_scale_is_held_in_float32(mixed_precision, jnp, dtype):
    given = jnp.asarray(2**15, dtype)
    scale = mixed_precision.DynamicLossScale(given, period=1).adjust(jnp.asarray(True))
    assert_identical(scale.loss_scale, F32(2**16))


@clause("SCALE-4")
@pytest.mark.parametrize("dtype", [F16, np.int32])
def test_the_scale_of_an_object_is_held_in_float32(mixed_precision, jnp, dtype):
    assert_identical(mixed_precision.LossScale(jnp.asarray(2**15, dtype))(), F32(2**15))


@clause("SCALE-4")
@pytest.mark.parametrize(
    "setting",
    [
        *({"loss_scale": value} for value in (0.0, -1.0, INF, NAN, 1e39, np.ones(2))),
        {"min_loss_scale": 0.0},
        {"period": 0},
        {"period": 1.5},
        {"factor": 1},
    ],
    ids=str,
)
def test_bad_settings_are_refused(mixed_precision, setting):
    with pytest.raises(ValueError, match="scale"):
        mixed_precision.DynamicLossScale(**{"loss_scale": 4.0, **setting})


@clause("SCALE-5")
def test_a_minimum_under_one(mixed_precision, variables, optax, half, run):
    w, scale = variables.Variable(0.0), mixed_precision.LossScale(1, minimum=1 / 16)
    optimizer = mixed_precision.LossScaleOptimizer(optax.SGD(1.0), scale)
    step = run(lambda: optimizer.minimize(lambda: half(w) * 256 * 512, [w]))
    for _ in range(3):
        step()
    assert floats([w, scale()]) == [-(2**17), 0.25]


@clause("SCALE-5")
def test_a_minimum_under_one_in_a_tree(mixed_precision, jnp, run):
    scale = mixed_precision.DynamicLossScale(jnp.float32(1), min_loss_scale=jnp.float32(0.5))
    step = run(lambda scale: scale.adjust(jnp.asarray(False)))
    assert float(step(step(scale)).loss_scale) == 0.5


@clause("SCALE-5", "SCALE-6")
def test_a_stall_warns_once(mixed_precision, run):
    step = run(lambda scale, finite: scale.adjust(finite))

    def warnings_from(scale, history):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            for finite in history:
                scale = step(scale, np.bool_(finite))
        assert float(scale.loss_scale) == 0.5
        return [(w.category, "skipped" in str(w.message)) for w in caught]

    scale = mixed_precision.DynamicLossScale(2.0, min_loss_scale=0.5)
    assert warnings_from(scale, [False] * (2 + 99) + [True, False, False]) == []
    assert warnings_from(scale, [False] * (2 + 200)) == [(RuntimeWarning, True)]


@clause("SCALE-6")
def test_a_stalled_optimizer_warns_under_jit(mixed_precision, variables, optax, jax):
    w = variables.Variable(1.0)
    optimizer = mixed_precision.LossScaleOptimizer(optax.SGD(1.0), mixed_precision.LossScale(1))
    step = jax.jit(lambda: optimizer.minimize(lambda: w * NAN, [w]))
    with pytest.warns(RuntimeWarning, match="skipped"):
        [step() for _ in range(196)]


@clause("SCALE-7")
def test_the_defaults_of_an_object(mixed_precision):
    scale = mixed_precision.LossScale()
    assert_identical(scale(), F32(2**15))
    assert (scale.growth_steps, scale.multiplier) == (2000, 2)


@clause("SCALE-7")
def test_no_gradients_are_good_for_an_object(mixed_precision):
    scale = mixed_precision.LossScale(4, growth_steps=1)
    assert bool(scale.update([None]))
    assert floats([scale()]) == [8]


@clause("SCALE-7")
def test_a_fixed_object(mixed_precision):
    scale = mixed_precision.LossScale(4, dynamic=False)
    assert bool(scale.update([INF]))
    assert_identical(scale(), F32(4))
    with pytest.raises(ValueError, match="at least 1"):
        mixed_precision.LossScale(0.5, dynamic=False)


@clause("SCALE-8")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_tape_keeps_a_tiny_gradient(mixed_precision, variables, half, run, dynamic):
    x, scale = variables.Variable(1.0), mixed_precision.LossScale(2**15, dynamic=dynamic)

    def gradient(tape):
        with tape:
            y = half(x) * 2**-13 * 2**-13
        return tape.gradient(y, x)

    assert_identical(gradient(variables.GradientTape()), F32(0))
    found = run(lambda: gradient(mixed_precision.LossScaleGradientTape(scale)))()
    assert_identical(found, F32(2**-26))


@clause("SCALE-8")
def test_the_tape_takes_every_kind_of_source(mixed_precision, variables, strategy, jnp, run):
    plain, unused = variables.Variable(2.0), variables.Variable(0.0)
    with strategy.scope():
        scale = mixed_precision.LossScale(32, growth_steps=1)
        mirrored = variables.Variable(3.0)
        cast = variables.create_autocast_variable(variables.Variable(5.0))

    def gradients(array):
        with mixed_precision.LossScaleGradientTape(scale) as tape:
            tape.watch(array)
            y = plain * mirrored * cast * array
        *found, none = tape.gradient(y, [plain, mirrored, cast, array, unused])
        assert none is None
        return found

    found = run(lambda: strategy.run(gradients, (each_replica(strategy, jnp, 1, 10),)))()
    expected = [[15, 150], [10, 100], [6, 60], [30, 30]]
    assert [floats(strategy.local_results(g)) for g in found] == expected
    assert floats([scale()]) == [64]


@clause("SCALE-8")
def test_the_tape_gives_one_gradient_unless_persistent(mixed_precision, variables, jnp):
    x, scale = variables.Variable(3.0), mixed_precision.LossScale(32, growth_steps=1)
    with mixed_precision.LossScaleGradientTape(scale, persistent=True) as tape:
        y = x * x
    weighted = tape.gradient(y, x, output_gradients=jnp.asarray(2, F32))
    assert floats([weighted, tape.gradient(y, x), scale()]) == [12, 6, 128]
    with mixed_precision.LossScaleGradientTape(scale) as tape:
        y = x * x
    tape.gradient(y, x)
    with pytest.raises(RuntimeError, match="persistent"):
        tape.gradient(y, x)
    with pytest.raises(ValueError, match="LossScale"):
        mixed_precision.LossScaleGradientTape(2.0)


@clause("SCALE-10")
def test_tapes_nest_in_replicas(mixed_precision, variables, strategy, run):
    with strategy.scope():
        x, scale = variables.Variable(3.0), mixed_precision.LossScale(32)

    def derivatives():
        with mixed_precision.LossScaleGradientTape(scale) as outer:
            with mixed_precision.LossScaleGradientTape(scale) as inner:
                y = x * x * x
            first = inner.gradient(y, x)
        return first, outer.gradient(first, x)

    found = run(lambda: strategy.run(derivatives))()
    assert [floats(strategy.local_results(g)) for g in found] == [[27, 27], [18, 18]]


@clause("SCALE-9")
@pytest.mark.parametrize(
    ("dynamic", "slope", "gradient", "after"),
    [(True, 3, 3, 2**14), (True, NAN, NAN, 1), (True, INF, INF, 1), (False, 3, INF, 2**20)],
)
def test_the_tape_tries_again(
    mixed_precision, variables, half, run, dynamic, slope, gradient, after
):
    x, scale = variables.Variable(1.0), mixed_precision.LossScale(2**20, dynamic=dynamic)

    def differentiate():
        with mixed_precision.LossScaleGradientTape(scale) as tape:
            y = half(x) * slope
        return tape.gradient(y, x)

    assert_identical(run(differentiate)(), F32(gradient))
    assert floats([scale()]) == [after]


@clause("SCALE-9")
def test_the_tape_tries_again_in_all_replicas(mixed_precision, variables, strategy, jnp, half, run):
    with strategy.scope():
        x, scale = variables.Variable(1.0), mixed_precision.LossScale(2**15, growth_steps=2)

    def differentiate(slope):
        with mixed_precision.LossScaleGradientTape(scale) as tape:
            y = half(x) * half(slope)
        return tape.gradient(y, x)

    step = run(lambda slopes: strategy.run(differentiate, (slopes,)))
    # The attempt that succeeds is a good step, so the next one makes two.
    for slopes, after in [([1, 12], 2**12), ([1, 2], 2**13)]:
        assert floats(strategy.local_results(step(each_replica(strategy, jnp, *slopes)))) == slopes
        assert floats([scale()]) == [after]


@clause("SCALE-10")
def test_the_tape_tries_the_minimum(mixed_precision, variables, half):
    x, scale = variables.Variable(1.0), mixed_precision.LossScale(4)
    with mixed_precision.LossScaleGradientTape(scale) as tape:
        y = half(x) * 40000
    assert floats([tape.gradient(y, x), scale()]) == [40000, 1]


@clause("SCALE-10")
def test_a_second_derivative_after_the_tape_has_failed(mixed_precision, variables, half, run):
    x, scale = variables.Variable(3.0), mixed_precision.LossScale(2**17)

    def derivatives():
        with variables.GradientTape() as outer:
            with mixed_precision.LossScaleGradientTape(scale) as inner:
                y = half(x) * half(x)
            first = inner.gradient(y, x)
        return first, outer.gradient(first, x)

    assert floats(run(derivatives)()) == [6, 2]


@clause("SCALE-10")
@pytest.mark.parametrize("initial", [8, 2**15])
def test_a_second_derivative_from_outside(mixed_precision, variables, half, run, initial):
    x, scale = variables.Variable(2.0), mixed_precision.LossScale(initial)

    @run
    def slope():
        with mixed_precision.LossScaleGradientTape(scale) as tape:
            y = half(x) * half(x) * half(x)
        return tape.gradient(y, x)

    with variables.GradientTape() as outer:
        first = slope()
    assert floats([first, outer.gradient(first, x)]) == [12, 12]


@clause("SCALE-1")
def test_a_scale_may_be_beyond_float16(mixed_precision, jnp):
    scale, small = mixed_precision.StaticLossScale(2.0**30), jnp.asarray(2.0**-20, F16)
    assert_identical(scale.scale(small), F16(1024))
    assert_identical(scale.unscale(jnp.asarray(1024, F16)), F16(2.0**-20))


@clause("SCALE-11")
def test_the_gradient_of_a_float16_variable_survives(mixed_precision, variables, optax):
    w, optimizer = variables.Variable(F16(0)), mixed_precision.LossScaleOptimizer(optax.SGD(1024.0))
    optimizer.minimize(lambda: w * 2.0**-13 * 2.0**-13, [w])
    assert floats([w]) == [-(2.0**-16)]


@clause("SCALE-11")
def test_the_settings_of_an_optimizer(mixed_precision, optax):
    def settings(x):
        return x.dynamic, x.initial_scale, x.dynamic_growth_steps, *floats([x.dynamic_counter])

    inner, fixed = optax.SGD(1.0), mixed_precision.LossScale(4, dynamic=False)
    optimizer = mixed_precision.LossScaleOptimizer(inner)
    assert optimizer.inner_optimizer is inner
    assert settings(optimizer) == (True, 2**15, 2000, 0)
    constant = mixed_precision.LossScaleOptimizer(optax.SGD(1.0), fixed)
    assert settings(constant) == (False, 4, None, None)
    for wrong in (optimizer, 3):
        with pytest.raises(TypeError, match="ptimizer"):
            mixed_precision.LossScaleOptimizer(wrong)


@clause("SCALE-11")
def test_an_optimizer_scales_in_the_dtype_it_is_given(mixed_precision, variables, optax, jnp, half):
    optimizer = mixed_precision.LossScaleOptimizer(optax.SGD(1.0))
    assert_identical(optimizer.get_scaled_loss(half(2.0)), F16(INF))
    assert_identical(optimizer.get_scaled_loss(lambda: half(0.5))(), F16(2**14))
    optimizer = mixed_precision.LossScaleOptimizer(optax.SGD(1.0), mixed_precision.LossScale(3))
    rows = variables.IndexedSlices(jnp.asarray([6], F32), jnp.asarray([7], np.int32))
    a, b, none, rows = optimizer.get_unscaled_gradients([jnp.asarray(5, F32), half(6), None, rows])
    assert_identical(a, F32(1.6666667))
    assert_identical(b, F16(2))
    assert none is None
    assert_identical(rows.values, F32([2]))
    assert_identical(rows.indices, np.int32([7]))


@clause("SCALE-11")
def test_an_optimizer_with_a_tape_of_ones_own(mixed_precision, variables, optax):
    w, optimizer = variables.Variable(4.0), mixed_precision.LossScaleOptimizer(optax.SGD(0.25))
    with variables.GradientTape() as tape:
        loss = optimizer.get_scaled_loss(w * w)
    optimizer.apply_gradients(zip(optimizer.get_unscaled_gradients(tape.gradient(loss, [w])), [w]))
    assert floats([w]) == [2]
    with variables.GradientTape() as tape:
        loss = w * w
    optimizer.minimize(loss, [w], tape=tape)
    assert floats([w]) == [1]


@clause("SCALE-12")
def test_an_optimizer_skips_without_a_trace(mixed_precision, variables, optax, jnp, run):
    a, b, inner = variables.Variable(1.0), variables.Variable(1.0), optax.SGD(0.5, momentum=0.5)
    optimizer = mixed_precision.LossScaleOptimizer(inner)
    step = run(lambda slope: optimizer.minimize(lambda: a + slope * b, [a, b]))
    for slope, expected in [(NAN, 1), (1, 0.5), (INF, 0.5), (1, -0.25)]:
        step(jnp.asarray(slope, F32))
        assert floats([a, b]) == [expected, expected]
    assert floats([optimizer.iterations, inner.iterations, optimizer.loss_scale]) == [4, 4, 2**13]


@clause("SCALE-12")
def test_an_optimizer_with_a_fixed_scale_never_skips(mixed_precision, variables, optax):
    w, scale = variables.Variable(1.0), mixed_precision.LossScale(4, dynamic=False)
    mixed_precision.LossScaleOptimizer(optax.SGD(1.0), scale).minimize(lambda: w * INF, [w])
    assert floats([w]) == [-INF]


@clause("SCALE-12")
def test_replicas_of_an_optimizer_skip_together(
    mixed_precision, variables, optax, strategy, jnp, run
):
    with strategy.scope():
        w, optimizer = variables.Variable(0.0), mixed_precision.LossScaleOptimizer(optax.SGD(1.0))

    def minimize(slope):
        optimizer.minimize(lambda: w * slope, [w])

    step = run(lambda slopes: strategy.run(minimize, (slopes,)))
    for slopes, expected in [([1, 2], -3), ([1, INF], -3), ([4, 1], -8)]:
        step(each_replica(strategy, jnp, *slopes))
        assert floats(strategy.local_results(w)) == [expected, expected]
    assert floats([optimizer.iterations, optimizer.loss_scale]) == [3, 2**14]


@clause("SCALE-13")
def test_an_optimizer_skips_a_float16_loss_that_overflows(mixed_precision, variables, optax, half):
    w, optimizer = variables.Variable(2.3), mixed_precision.LossScaleOptimizer(optax.SGD(1.0))
    for expected in (F32(2.3), F32(2.3) - 1):
        optimizer.minimize(lambda: half(w), [w])
        assert floats([w, optimizer.loss_scale]) == [expected, 2**14]


@clause("SCALE-14")
def test_resuming_from_state_variables(mixed_precision, variables, optax):
    def start(value, **settings):
        scale = mixed_precision.LossScale(8, growth_steps=2, **settings)
        optimizer = mixed_precision.LossScaleOptimizer(optax.Adam(0.1), scale)
        return variables.Variable(value, name="w"), optimizer

    def train(w, optimizer, slopes):
        for slope in slopes:
            optimizer.minimize(lambda slope=slope: slope * w * w, [w])
        return {name: x.numpy() for name, x in optimizer.state_variables().items()}

    w, optimizer = start(1.0)
    saved = train(w, optimizer, [1, INF, 2])
    assert (saved["loss_scale/scale"], saved["loss_scale/good_steps"]) == (4, 1)
    twin, resumed = start(w.numpy())
    resumed.restore_later(saved)
    np.testing.assert_equal(train(twin, resumed, [3, 1]), train(w, optimizer, [3, 1]))
    assert_identical(twin.numpy(), w.numpy())

    _, fixed = start(1.0, dynamic=False)
    with pytest.raises(ValueError, match="loss_scale/scale"):
        fixed.restore_later(saved)
    assert floats([fixed.iterations]) == [0]


@clause("SCALE-15")
def test_a_model_that_underflows_learns_only_with_scaling(hk, jax, jnp, mixed_precision, rng):
    x, target = rng.normal(size=(16, 3)).astype(F32), F32([[1], [-2], [0.5]])
    model = hk.transform(lambda x: hk.Linear(1, with_bias=False, w_init=jnp.zeros)(x))
    tiny = 2.0**-28  # the gradient that reaches float16 is under half of its smallest number

    def loss(params, scale):
        return scale.scale(tiny * jnp.mean((model.apply(params, None, x) - x @ target) ** 2))

    def train(scale):
        @jax.jit
        def step(params, scale):
            gradients = scale.unscale(jax.grad(loss)(params, scale))
            stepped = jax.tree.map(lambda w, g: w - 0.25 / tiny * g, params, gradients)
            finite = mixed_precision.all_finite(gradients)
            return mixed_precision.select_tree(finite, stepped, params), scale.adjust(finite)

        params = model.init(None, x)
        for _ in range(300):
            params, scale = step(params, scale)
        return params["linear"]["w"]

    with mixed_precision.push_policy(hk.Linear, mixed_precision.parse_policy("c=f16,o=f32")):
        assert_identical(train(mixed_precision.NoOpLossScale()), np.zeros((3, 1), F32))
        # It starts far too high, so that it has to fall before any step is taken.
        learned = train(mixed_precision.DynamicLossScale(jnp.asarray(2.0**50, F32)))
    assert learned.dtype == F32
    assert_within(learned, target, 0.01)  # five of float16's steps at 2


@clause("SCALE-15")
def test_an_optimizer_rescues_an_autocast_weight(mixed_precision, variables, optax, jnp, jax):
    def train(optimizer):
        w = variables.create_autocast_variable(variables.Variable(0.0))

        def loss():
            with variables.enable_auto_cast_variables(F16):
                error = w - 3
            return 2.0**-28 * jnp.astype(error, F32) ** 2

        step = jax.jit(lambda: optimizer.minimize(loss, [w]))
        for _ in range(20):
            step()
        return w.numpy()

    assert_identical(train(optax.SGD(2.0**26)), F32(0))
    learned = train(mixed_precision.LossScaleOptimizer(optax.SGD(2.0**26)))
    assert learned.dtype == F32
    assert_within(learned, 3, 2.0**-9)  # one of float16's steps


@clause("SCALE-11")
def test_minimize_inside_the_block_of_a_plain_tape_only(variables, mixed_precision, optax):
    w, scale = variables.Variable(1.0), mixed_precision.LossScale(4)
    optimizer = mixed_precision.LossScaleOptimizer(optax.SGD(0.125), scale)
    with variables.GradientTape() as tape:
        optimizer.minimize(2 * w, [w], tape=tape)
    with pytest.raises(TypeError):
        optimizer.minimize(lambda: 2 * w, [w], tape=mixed_precision.LossScaleGradientTape(scale))
    assert float(w) == 0.75
