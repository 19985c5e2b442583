"""Cases for spec/replicas.md."""

import threading

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within


@pytest.fixture
def strategy(distribute):
    return distribute.MirroredStrategy(["/cpu:1", "/cpu:2"])


@pytest.fixture(params=["eager", "jit"])
def stage(request, jax):
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture
def each(strategy, jnp):
    """Make a per-replica value of one array for each replica."""
    return lambda *values: strategy.experimental_distribute_values_from_function(
        lambda context: jnp.asarray(values[context.replica_id_in_sync_group])
    )


def parts(strategy, value):
    return [x.numpy().tolist() for x in strategy.experimental_local_results(value)]


@clause("REP-1")
def test_default_strategy(distribute, variables):
    default = distribute.get_strategy()
    assert default.num_replicas_in_sync == 1
    assert default.run(lambda x, y: x + y, args=(1,), kwargs={"y": 2}) == 3
    with default.scope():
        assert not distribute.has_strategy()
        assert not isinstance(variables.Variable(1.0), distribute.DistributedVariable)


@clause("REP-2")
def test_strategy_in_force(distribute, strategy):
    seen = []

    def look():
        seen.append((distribute.has_strategy(), distribute.get_strategy() is strategy))

    with strategy.scope(), strategy.scope():
        look()
    strategy.run(look)
    look()
    assert seen == [(True, True)] * 3 + [(False, False)]


@clause("REP-2")
def test_strategies_do_not_nest(distribute, strategy, each):
    other = distribute.MirroredStrategy(["/cpu:0"])
    with strategy.scope(), pytest.raises(RuntimeError), other.scope():
        pass
    with pytest.raises(RuntimeError):
        strategy.run(lambda: strategy.run(lambda: None))
    with pytest.raises(RuntimeError):
        strategy.run(lambda x: strategy.reduce("sum", x, axis=None), args=(each(1.0, 3.0),))


@clause("REP-3")
def test_device_names(distribute):
    strategy = distribute.MirroredStrategy(["/CPU:0", "/device:CPU:1", "cpu:2"])
    assert strategy.num_replicas_in_sync == 3


@clause("REP-3")
@pytest.mark.parametrize("devices", [[], ["/cpu:1", "CPU:01"], ["/cpu:one"], ["nonsense"]], ids=str)
def test_bad_devices(distribute, devices):
    with pytest.raises(ValueError):
        distribute.MirroredStrategy(devices)


@clause("REP-4")
def test_mirrored_variable(distribute, variables, strategy, stage):
    draws = iter([1.0, 2.0])
    with strategy.scope():
        v = variables.Variable(lambda: next(draws))
    for kind in (distribute.MirroredVariable, distribute.DistributedVariable, variables.Variable):
        assert isinstance(v, kind)
    assert parts(strategy, v) == [1, 1]
    stage(lambda: v.assign_add(2.0))()
    assert parts(strategy, v) == [3, 3]


@clause("REP-4", "REP-6")
def test_each_replica_reads_its_own_copy(variables, strategy, stage):
    with strategy.scope():
        v = variables.Variable(1.0)
    strategy.experimental_local_results(v)[1].assign(5.0)
    assert parts(strategy, stage(lambda: strategy.run(lambda: v + 0))()) == [1, 5]


@clause("REP-4")
def test_variable_made_in_replicas(variables, strategy, each):
    made = []
    strategy.run(lambda x: made.append(variables.Variable(x)), args=(each(1.0, 3.0),))
    assert made[0] is made[1]
    assert parts(strategy, made[0]) == [1, 1]


@clause("REP-4")
def test_view_of_a_mirrored_variable(distribute, variables, strategy):
    with strategy.scope():
        view = variables.create_autocast_variable(variables.Variable(1.0))
    assert isinstance(view, distribute.DistributedVariable)
    plain = variables.create_autocast_variable(variables.Variable(1.0))
    assert not isinstance(plain, distribute.DistributedVariable)


@clause("REP-5")
def test_arguments_and_results(strategy, each, stage):
    def replica(nested, shared, *, named):
        return {"sum": nested["x"][0] + shared + named, "pair": (2 * named, None)}

    run = stage(lambda x, y: strategy.run(replica, ({"x": [x]}, 100.0), {"named": y}))
    for x in (1.0, 2.0):
        result = run(each(x, 3.0), each(10.0, 20.0))
        assert parts(strategy, result["sum"]) == [110 + x, 123]
        assert parts(strategy, result["pair"][0]) == [20, 40]
        assert result["pair"][1] is None


@clause("REP-6")
def test_local_results_of_a_container(strategy, each):
    first, second = strategy.local_results({"x": each(1.0, 3.0), "same": "text"})
    assert (first, second) == ({"x": 1, "same": "text"}, {"x": 3, "same": "text"})


@clause("REP-6")
def test_local_results_of_a_plain_value(strategy):
    assert strategy.local_results(None) == (None, None)


@clause("REP-7")
@pytest.mark.parametrize(
    ("op", "axis", "expected"),
    [("sum", None, [4, 8]), ("MEAN", None, [2, 4]), ("SUM", 0, 12), ("mean", 0, 3)],
)
def test_reduce(strategy, each, stage, op, axis, expected):
    result = stage(lambda x: strategy.reduce(op, x, axis=axis))(each([1.0, 2.0], [3.0, 6.0]))
    assert_identical(result.numpy(), np.float32(expected))


@clause("REP-7")
def test_mean_of_uneven_shares(strategy, each):
    assert strategy.reduce("mean", each([1.0, 2.0, 3.0], [10.0]), axis=0).numpy() == 4


@clause("REP-7")
def test_bad_reductions(strategy, each, jnp):
    with pytest.raises(ValueError):
        strategy.reduce("max", each(1.0, 3.0), axis=None)
    with pytest.raises(ValueError):
        strategy.reduce("sum", jnp.asarray(3.0), axis=None)


@clause("REP-8")
def test_values_from_a_function(strategy, jnp):
    value = strategy.experimental_distribute_values_from_function(
        lambda c: jnp.asarray([c.replica_id_in_sync_group, c.num_replicas_in_sync])
    )
    assert parts(strategy, value) == [[0, 2], [1, 2]]


@clause("REP-8")
@pytest.mark.parametrize("size", [0, 1, 4, 5])
def test_split(strategy, stage, size):
    rows = np.arange(size, dtype=np.int32)
    batch = stage(strategy.split)({"x": rows, "y": -rows})
    assert parts(strategy, batch["y"]) == [x.tolist() for x in np.array_split(-rows, 2)]


@clause("REP-9")
@pytest.mark.parametrize(
    ("aggregation", "written"),
    [("sum", [4, 4]), ("mean", [2, 2]), ("only_first_replica", [1, 1]), ("none", [1, 3])],
)
def test_aggregation(variables, strategy, each, stage, aggregation, written):
    with strategy.scope():
        v, w = (variables.Variable(10.0, aggregation=aggregation) for _ in range(2))

    def write(x):
        v.assign(x)
        w.assign_sub(x)
        return v + 0

    assert parts(strategy, stage(lambda x: strategy.run(write, (x,)))(each(1.0, 3.0))) == written
    assert parts(strategy, v) == written
    assert parts(strategy, w) == [10 - x for x in written]


@clause("REP-9")
@pytest.mark.parametrize(("aggregation", "written"), [("sum", 4), ("mean", 2)])
def test_replicas_write_one_constant(variables, strategy, aggregation, written):
    with strategy.scope():
        v = variables.Variable(10.0, aggregation=aggregation)
    strategy.run(lambda: v.assign(2.0))
    assert parts(strategy, v) == [written] * 2


@clause("REP-9")
@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [("sum", [1, 5, 4]), ("mean", [0.5, 2.5, 2]), ("only_first_replica", [1, 2, 0])],
)
def test_scatter_in_replicas(variables, strategy, each, stage, aggregation, expected):
    with strategy.scope():
        v = variables.Variable([0.0, 0.0, 0.0], aggregation=aggregation)

    def scatter(values, indices):
        v.scatter_add(variables.IndexedSlices(values, indices, v.shape))

    stage(lambda *xs: strategy.run(scatter, xs))(each([1.0, 2.0], [3.0, 4.0]), each([0, 1], [1, 2]))
    assert parts(strategy, v) == [expected] * 2


@clause("REP-9")
def test_scatter_without_a_sum(variables, strategy, jnp):
    with strategy.scope():
        v = variables.Variable([0.0], aggregation="sum")
    rows = variables.IndexedSlices(jnp.asarray([1.0]), jnp.asarray([0]))
    with pytest.raises(NotImplementedError):
        strategy.run(lambda: v.scatter_max(rows))


@clause("REP-9")
def test_plain_variable_in_replicas(variables, strategy, each):
    v = variables.Variable(0.0)
    strategy.run(lambda x: v.assign(10 * v + x, read_value=False), (each(1.0, 3.0),))
    assert v.numpy() == 13


@clause("REP-10")
@pytest.mark.parametrize(
    ("aggregation", "read"), [("sum", 24), ("mean", 12), ("only_first_replica", 11)]
)
def test_sync_on_read(variables, strategy, each, stage, aggregation, read):
    with strategy.scope():
        v = variables.Variable(10.0, synchronization="on_read", aggregation=aggregation)

    def add(x):
        v.assign_add(x)
        return v + 0

    assert parts(strategy, stage(lambda x: strategy.run(add, (x,)))(each(1.0, 3.0))) == [11, 13]
    assert (v.numpy(), v.trainable) == (read, False)
    v.assign(7.0)
    assert v.numpy() == 7


@clause("REP-10")
@pytest.mark.parametrize(("method", "copies"), [("assign", [8, 0]), ("assign_add", [10, 0])])
def test_a_sum_is_written_to_the_first_copy(variables, strategy, method, copies):
    with strategy.scope():
        v = variables.Variable(1.0, synchronization="on_read", aggregation="sum")
        getattr(v, method)(8.0)
    assert parts(strategy, v) == copies


@clause("REP-10")
def test_sync_on_read_needs_an_aggregation(variables, strategy):
    with strategy.scope():
        v = variables.Variable(10.0, synchronization="on_read")
    with pytest.raises(ValueError):
        v.numpy()


@clause("REP-11")
def test_scopes_reach_into_replicas(variables, strategy):
    with strategy.scope():
        v = variables.create_autocast_variable(variables.Variable(1.0))
    seen = []
    with variables.enable_auto_cast_variables(np.float16):
        strategy.run(lambda: seen.append(v.dtype))
    assert seen == [np.float16, np.float16]


@clause("REP-11")
def test_the_scopes_of_a_replica_are_its_own(variables, strategy, each):
    with strategy.scope():
        v = variables.create_autocast_variable(variables.Variable(1.0))
        total = variables.Variable(0.0, aggregation="sum")
    wanted, seen = iter([np.float64, np.float16]), []

    def replica(x):
        seen.append(v.dtype)
        with variables.enable_auto_cast_variables(next(wanted)):
            total.assign(x)  # the other replica runs meanwhile
            seen.append(v.dtype)

    strategy.run(replica, (each(1.0, 3.0),))
    assert seen == [np.float32, np.float32, np.float64, np.float16]


@clause("REP-11")
def test_gradients_in_replicas(variables, strategy, each, stage):
    with strategy.scope():
        v = variables.Variable(2.0)

    def replica(x):
        with variables.GradientTape() as tape:
            y = x * v * v
        return tape.gradient(y, v)

    assert parts(strategy, stage(lambda x: strategy.run(replica, (x,)))(each(1.0, 3.0))) == [4, 12]


@clause("REP-11")
def test_grad_in_replicas(jax, variables, strategy, each, stage):
    with strategy.scope():
        v = variables.Variable(2.0)
    replica = jax.grad(lambda v, x: x * v * v)
    gradients = stage(lambda x: strategy.run(replica, (v, x)))(each(1.0, 3.0))
    assert parts(strategy, gradients) == [4, 12]


@clause("REP-11")
def test_tape_around_run(variables, strategy, each, stage):
    with strategy.scope():
        v = variables.Variable(2.0)

    def gradient(x):
        with variables.GradientTape() as tape:
            y = strategy.reduce("sum", strategy.run(lambda x: x * v * v, (x,)), axis=None)
        return tape.gradient(y, v)

    assert stage(gradient)(each(1.0, 3.0)).numpy() == 16


@clause("REP-11")
def test_run_inside_a_context(hk, jax, strategy):
    def model(x):
        y = strategy.run(lambda x: hk.Linear(1, w_init=hk.initializers.Constant(2))(x), (x,))
        return hk.Linear(1)(strategy.reduce("sum", y)), y

    x, model = strategy.split(np.float32([[1], [3]])), hk.transform(model)
    params = model.init(jax.random.PRNGKey(0), x)
    assert sorted(params) == ["linear", "linear_1"]
    assert parts(strategy, model.apply(params, None, x)[1]) == [[[2]], [[6]]]


def train(strategy, variables, jnp, stage, make_optimizer, loss, start, batches):
    """Return the weights after a step on each batch, having checked that all copies agree."""
    with strategy.scope():
        w, optimizer = variables.Variable(start), make_optimizer()

    def replica(*share):
        optimizer.minimize(lambda: loss(w, *share), [w])

    def deal(rows):
        shares = np.split(rows, strategy.num_replicas_in_sync)
        return strategy.experimental_distribute_values_from_function(
            lambda context: jnp.asarray(shares[context.replica_id_in_sync_group])
        )

    step = stage(lambda shares: strategy.run(replica, shares))
    for batch in batches:
        step(tuple(map(deal, batch)))
    assert optimizer.iterations.numpy() == len(batches)
    for variable in [w, *optimizer.variables]:
        first, *others = parts(strategy, variable)
        assert others == [first] * (strategy.num_replicas_in_sync - 1)
    return w.numpy()


@clause("REP-12")
def test_halves_end_where_the_whole_does(distribute, variables, optax, jnp, strategy, stage, rng):
    rows, columns, steps, rate = 16, 4, 20, 0.25
    x, y = rng.uniform(-1, 1, (rows, columns)), rng.uniform(-1, 1, (rows, 1))
    x, y = x.astype(np.float32), y.astype(np.float32)

    # With |x| <= 1, rate * columns <= 2 keeps a step from stretching errors, so their norms add. A
    # gradient is a sum of rows sums of columns + 1 terms; the scalings are by powers of two.
    w, bound, unit = np.zeros((columns, 1)), 0.0, 2.0**-24
    for _ in range(steps):
        terms = abs(x).T @ (abs(x) @ abs(w) + abs(y)) / rows
        w = w - rate * x.T @ (x @ w - y) / rows
        bound += unit * np.linalg.norm(rate * (rows + columns + 2) * terms + abs(w))

    def loss(w, x, y):
        return jnp.sum(jnp.square(jnp.matmul(x, w) - y)) / (2 * rows)

    task = (lambda: optax.SGD(rate), loss, np.zeros((columns, 1), np.float32), [(x, y)] * steps)
    halves = train(strategy, variables, jnp, stage, *task)
    whole = train(distribute.get_strategy(), variables, jnp, stage, *task)
    assert_within(halves, w, bound, "two replicas")
    assert_within(whole, w, bound, "one replica")


@clause("REP-12")
@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_exact_sums_end_identically(distribute, variables, optax, jnp, strategy, stage, rng, name):
    batches = [(x,) for x in rng.integers(-8, 9, (4, 6, 3)).astype(np.float32)]
    start = np.ones(3, np.float32)
    task = (lambda: getattr(optax, name)(0.1), lambda w, x: jnp.sum(x * w), start, batches)
    whole = train(distribute.get_strategy(), variables, jnp, stage, *task)
    assert_identical(train(strategy, variables, jnp, stage, *task), whole)
    assert (whole != start).any()


@clause("REP-13")
@pytest.mark.parametrize("writes", [[True, False], [False, True]], ids=str)
def test_replicas_must_all_meet(variables, strategy, writes):
    with strategy.scope():
        v = variables.Variable(1.0, aggregation="sum")
    writes = iter(writes)
    with pytest.raises(RuntimeError):
        strategy.run(lambda: v.assign(2.0) if next(writes) else None)
    assert parts(strategy, v) == [1, 1]


@clause("REP-13")
def test_meeting_and_traced_bodies(jax, variables, strategy):
    with strategy.scope():
        v = variables.Variable(1.0, aggregation="sum")

    def thrice(function):
        jax.lax.scan(lambda carry, _: (carry, function()), 0, None, length=3)

    def add():
        v.assign_add(1.0)

    with pytest.raises(RuntimeError):
        strategy.run(lambda: thrice(add))
    thrice(lambda: strategy.run(add))
    assert parts(strategy, v) == [7, 7]


@clause("REP-14")
@pytest.mark.parametrize("failing", [0, 1])
def test_exception_in_a_replica(variables, strategy, each, stage, failing):
    with strategy.scope():
        v = variables.Variable(1.0, aggregation="sum")
    numbers, started, unwound = iter(range(4)), [], []

    def replica(x):
        started.append(threading.current_thread())
        try:
            if next(numbers) == failing:
                raise KeyError("lost")
            v.assign_add(x)
        finally:
            unwound.append(threading.current_thread())

    with pytest.raises(KeyError, match="lost"):
        stage(lambda x: strategy.run(replica, (x,)))(each(1.0, 1.0))
    assert set(started) == set(unwound)
    assert not any(thread.is_alive() for thread in started)
    strategy.run(replica, (each(1.0, 1.0),))
    assert parts(strategy, v) == [3, 3]
