"""What the conformance cases leave out about replicas and optimizer objects: faults, internals."""

import copy
import functools
import pickle
import signal
import threading

import numpy as np
import pytest

import refnn
from refnn import backends, optim
from refnn import numpy as jnp
from refnn.distribute import MirroredStrategy, MirroredVariable
from refnn.distribute.replicas import collective, current_replica
from refnn.distribute.values import add_up
from refnn.variables import (
    GradientTape,
    IndexedSlices,
    Variable,
    create_autocast_variable,
    from_tree,
    variable_creator_scope,
)

STRATEGY = MirroredStrategy(["/cpu:0", "/cpu:1", "/cpu:2"])


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("refnn")]


def mirrored(value, **kwargs):
    with STRATEGY.scope():
        return Variable(value, **kwargs)


def index():
    return current_replica().index


def test_a_collective_runs_once_outside_the_replicas():
    held = []

    def hold(values):
        held.append((values, current_replica(), threading.current_thread()))
        return len(held)

    result = STRATEGY.run(lambda: collective(hold, index()))
    assert STRATEGY.local_results(result) == (1, 1, 1)
    assert collective(hold, "alone") == 2
    here = threading.current_thread()
    assert held == [([0, 1, 2], None, here), (["alone"], None, here)]


@pytest.mark.parametrize("stage", [refnn.jit, lambda f: f], ids=["jit", "eager"])
def test_a_gradient_through_a_collective_is_right_or_an_error(stage):
    def total(x):
        return collective(add_up, x * x)

    def taped(x):
        with GradientTape() as tape:
            tape.watch(x)
            y = total(x)
        return tape.gradient(y, x)

    def run(replica, x):
        return STRATEGY.reduce("sum", STRATEGY.run(replica, (x,)))

    x = jnp.array(2.0)
    assert stage(refnn.grad(lambda x: run(total, x)))(x) == 36  # of 3 * 3 * x**2
    unused = refnn.grad(lambda x: x * refnn.lax.stop_gradient(total(x)))
    assert stage(lambda x: run(unused, x))(x) == 36
    for replica in (refnn.grad(total), taped):
        with pytest.raises(RuntimeError, match="around `strategy.run`"):
            stage(functools.partial(run, replica))(x)


def test_jit_follows_a_change_of_devices():
    strategy = MirroredStrategy(["/cpu:0"])
    count = refnn.jit(lambda: strategy.reduce("sum", strategy.run(lambda: jnp.ones(()))))
    assert count() == 1
    strategy.devices = ("/cpu:0", "/cpu:1")
    assert count() == 2


def test_jit_follows_an_optimizer_that_shares_a_count():
    w, first, second = Variable(1.0), optim.SGD(0.0), optim.SGD(0.0)
    step = refnn.jit(lambda: second.apply_gradients([(1.0, w)]))
    step(), step()
    optim.CaseOptimizer((bool, first), default_optimizer=second)
    step()
    assert first.iterations == 1
    with pytest.raises(AttributeError, match="settings are fixed"):
        second.transformation = optim.sgd(1.0)


def test_add_up_passes_over_none():
    result = STRATEGY.run(lambda: collective(add_up, [index(), None, 5.0 if index() else None]))
    assert STRATEGY.local_results(result) == ([3, None, 10],) * 3


def test_a_16_bit_sum_rounds_once():
    parts = STRATEGY.split(np.float16([2048, 1, 1]))
    assert STRATEGY.reduce("sum", parts).tolist() == [2050]


def test_an_exception_in_a_collective_surfaces():
    with pytest.raises(ZeroDivisionError):
        STRATEGY.run(lambda: collective(lambda values: 1 / values[0], index()))


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("busy", [0, 1, 2])
def test_ctrl_c_stops_a_replica_that_would_never_end(busy):
    def replica():
        collective(sum, 0)
        if index() == busy:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                jnp.ones(2) + 1
        collective(sum, 0)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            STRATEGY.run(replica)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_replica_that_swallows_its_stop_does_not_hang():
    def replica():
        if index() == 2:
            raise KeyError
        try:
            collective(sum, 0)
        except BaseException:
            collective(sum, 0)

    with pytest.raises(KeyError) as caught:
        STRATEGY.run(replica)
    assert caught.value.__notes__ == ["Raised in replica 2."]


def test_replicas_that_disagree_are_named():
    v, w = (mirrored(0.0, name=name, aggregation="sum") for name in "vw")
    optimizer = optim.SGD(1.0)
    for replica, error, message in [
        (lambda: (v if index() else w).assign(1.0), RuntimeError, "'w:0', 'v:0'"),
        (lambda: (v.assign if index() else v.assign_add)(1.0), RuntimeError, "different writes"),
        (
            lambda: collective(add_up, 1) if index() else v.assign(1.0),
            RuntimeError,
            "1 waits in add_up",
        ),
        (lambda: optimizer.apply_gradients([(1.0, [v, w, w][index()])]), RuntimeError, "one order"),
        (lambda: [0] * index(), ValueError, "one structure"),
    ]:
        with pytest.raises(error, match=message):
            STRATEGY.run(replica)
    assert (v.item(), w.item()) == (0, 0)


def test_mistakes_name_their_repair():
    v, count, other = mirrored(0.0), mirrored(0, aggregation="mean"), MirroredStrategy()
    uneven = STRATEGY.split(np.ones(4))
    for mistake, error, message in [
        (lambda: MirroredStrategy("/cpu:0"), TypeError, "are a list"),
        (lambda: STRATEGY.run(abs, jnp.ones(1)), ValueError, r"args=\(x,\)"),
        (lambda: other.run(v.value), ValueError, "that strategy's scope"),
        (lambda: other.run(abs, (uneven,)), ValueError, "for 3 replicas"),
        (lambda: STRATEGY.reduce("sum", uneven), ValueError, "pass axis=0"),
        (lambda: STRATEGY.split((np.ones(3), np.ones(6))), ValueError, "one length"),
        (lambda: STRATEGY.run(count.assign, (1,)), ValueError, "can't hold a mean"),
        (lambda: optim.Optimizer(optim.adam), TypeError, "gradient transformations"),
        (lambda: optim.SGD(1).apply_gradients([(v, 1.0)]), TypeError, r"\(gradient, variable\)"),
        (lambda: optim.SGD(1).apply_gradients([(1, count)]), ValueError, "make it a float"),
        (lambda: optim.SGD(1).apply_gradients([(uneven, v)]), TypeError, "inside `strategy.run`"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_a_gpu_never_falls_back():
    with pytest.raises(backends.BackendUnavailableError, match=r'"/gpu:999" needs .* "cupy"'):
        MirroredStrategy(["/cpu:0", "/device:GPU:999"])


def test_reprs_and_copies():
    v = mirrored(1.0, name="x")
    assert repr(v).startswith("MirroredVariable:{0: <Variable 'x:0' shape=() dtype=float32")
    assert repr(create_autocast_variable(v)).startswith(
        "<AutoCastDistributedVariable dtype=float32 true_dtype=float32 inner_variable=Mirrored"
    )
    assert [x.device for x in STRATEGY.local_results(v)] == list(STRATEGY.devices)
    for clone in (copy.deepcopy(v), pickle.loads(pickle.dumps(v))):
        clone.assign(2.0)
        assert STRATEGY.reduce("sum", STRATEGY.run(lambda w: w + v, (clone,))) == 9


def test_a_jitted_function_reads_each_replicas_own_copy():
    v = mirrored(1.0)
    v.values[2].assign(5.0)
    read = refnn.jit(lambda: v + 0)
    assert [read(), *STRATEGY.local_results(STRATEGY.run(read))] == [1, 1, 1, 5]


def test_a_model_trains_on_three_replicas_from_two_traces():
    model = refnn.transform(lambda x: refnn.nets.MLP([4, 1])(x))
    x = np.random.default_rng(0).normal(size=(7, 3))
    with STRATEGY.scope():
        params = from_tree(model.init(refnn.random.PRNGKey(0), x), create_autocast_variable)
    optimizer, traces = optim.Adam(0.05), []

    def loss(x):
        return jnp.square(model.apply(params, None, x) - 1).sum()

    @refnn.jit
    def step(x):
        traces.append(x)
        STRATEGY.run(lambda x: optimizer.minimize(lambda: loss(x), params), (STRATEGY.split(x),))

    first = loss(x)
    for _ in range(40):
        step(x)
    assert loss(x) < first / 10
    assert len(traces) == 2  # the first made the state
    assert all(isinstance(v, MirroredVariable) for v in optimizer.variables[1:])


@pytest.mark.parametrize("stage", [refnn.jit, lambda f: f], ids=["jit", "eager"])
def test_a_step_that_is_not_kept_changes_nothing(stage):
    w, optimizer = mirrored([3.0, 4.0], constraint=lambda w: w / 2), optim.Adam(1.0)
    step = stage(lambda g: optimizer._step([g], [w], jnp.isfinite(g).all()))
    for _ in range(2):
        optimizer.build([w])
        before = [v.tolist() for v in (w, *optimizer.variables)]
        step(jnp.array([1.0, np.nan]))
        assert [v.tolist() for v in (w, *optimizer.variables)] == before
        step(jnp.ones(2))
        assert w.tolist() != before[0]
    assert optimizer.iterations == 0


def test_state_is_made_past_variable_creators():
    w = Variable(1.0)
    with variable_creator_scope(lambda make, **kwargs: create_autocast_variable(make(**kwargs))):
        optimizer = optim.Adam(0.1)
        optimizer.build([w])
    assert {type(v) for v in optimizer.variables} == {Variable}


def test_masks_go_by_name_and_a_rate_may_be_a_variable():
    weights, rate = [Variable(1.0, name="w") for _ in range(2)], Variable(1.0)
    frozen = optim.masked(optim.scale(0), {"w": True, "w_1": False})
    optimizer = optim.Optimizer(optim.chain(optim.sgd(lambda count: rate), frozen))
    step = refnn.jit(lambda: optimizer.minimize(lambda: sum(weights), weights))
    for value in (1.0, 2.0, 4.0):
        rate.assign(value)
        step()
    assert [w.item() for w in weights] == [1, -6]


def test_a_deep_copy_trains_by_itself():
    w, optimizer = mirrored(0.0), optim.SGD(1.0, momentum=0.5)
    optimizer.apply_gradients([(1.0, w)])
    twin, twin_optimizer = copy.deepcopy((w, optimizer))
    twin_optimizer.apply_gradients([(1.0, twin)])
    assert (w.item(), twin.item(), optimizer.iterations.item()) == (-1, -2.5, 1)


def test_sparse_gradients_of_replicas_add_up():
    w, optimizer = mirrored([0.0, 0.0]), optim.SGD(1.0)
    STRATEGY.run(lambda: optimizer.apply_gradients([(IndexedSlices([1.0], [index() % 2]), w)]))
    assert w.tolist() == [-2, -1]


def test_a_bad_constraint_changes_nothing():
    good, bad, optimizer = Variable(1.0), Variable([1.0], constraint=jnp.sum), optim.Adam(1.0)
    with pytest.raises(ValueError, match="must keep its shape"):
        optimizer.minimize(lambda: good + bad, [good, bad])
    assert (good.item(), [v.item() for v in optimizer.variables]) == (1, [0] * 6)


def test_a_restore_lists_every_mismatch_and_can_be_saved_again():
    saved, fresh, other = optim.Adam(0.1), optim.Adam(0.1), optim.RMSprop(0.1)
    saved.apply_gradients([(1.0, Variable(1.0, name="w"))])
    state = {name: v.numpy() for name, v in saved.state_variables().items()}
    fresh.restore_later(state)
    assert {name: v.numpy() for name, v in fresh.state_variables().items()} == state
    other.build([Variable([1.0], name="w"), Variable(1.0, name="b")])
    with pytest.raises(ValueError, match=r"(?s)nu/b was not.*count was.*mu/w was.*is float32\[1\]"):
        other.restore_later(state)
    assert other.iterations == 0
