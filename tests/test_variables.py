"""What subclasses of Variable, View and GradientTape rely on, and the wording of errors."""

import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import refnn
from refnn import mixed_precision, optim, quant
from refnn import numpy as jnp
from refnn.distribute import MirroredStrategy, MirroredVariable
from refnn.variables import (
    GradientTape,
    IndexedSlices,
    QuantizedVariable,
    Variable,
    create_autocast_variable,
    enable_auto_cast_variables,
    quantized_scope,
)
from refnn.variables.view import View


class Sign(View):
    def on_read(self, value):
        return jnp.where(value < 0, -1, 1).astype(value.dtype)


@pytest.mark.parametrize("run", [lambda f: f, refnn.jit])
def test_views_stack_in_either_order(run):
    v = Variable(-1e-9, name="v")
    cast_first, sign_first = Sign(create_autocast_variable(v)), create_autocast_variable(Sign(v))
    for view, expected in ((cast_first, 1), (sign_first, -1)):
        with enable_auto_cast_variables("float16"):
            read = run(view.value)()
            assert (read.item(), read.dtype, view.dtype) == (expected, np.float16, np.float16)
        assert (view.name, view.true_dtype) == ("v:0", np.float32)
        assert view.assign_add(0.0).innermost is v
        assert view.stored().item() == np.float32(-1e-9)


def test_a_view_is_of_the_kind_under_it():
    with MirroredStrategy().scope():
        view = Sign(create_autocast_variable(Variable(1.0)))
    assert isinstance(view, MirroredVariable)
    assert not isinstance(Sign(Variable(1.0)), MirroredVariable)
    assert repr(view).startswith("<SignDistributedVariable dtype=float32 inner_variable=<AutoCast")


def test_variables_that_the_first_release_pickled():
    data = Path(__file__).with_name("variables_0_1_0.pkl").read_bytes()
    v, cast, quantized, mirrored, keys = pickle.loads(data)
    assert (v.name, v.trainable, v.tolist()) == ("v:0", False, [1, 2])
    cast.assign_add([1, 1])
    assert (quantized.precision, quantized.tolist()) == (1, [2, 3])
    assert (mirrored.aggregation, [x.item() for x in mirrored.values]) == ("sum", [3, 3])
    assert next(keys).tolist() == [1705926158, 899080142]


def counted(function):
    """Return `jit(function)`, and a list that grows with each trace."""
    traces = []
    return refnn.jit(lambda: traces.append(None) or function()), traces


def test_only_an_attribute_that_a_trace_read_makes_it_stale():
    v, other = Variable(1.0), Variable(1.0)
    read, traces = counted(lambda: v * v.trainable)
    assert read() == 1
    other.trainable, v.constraint, v.trainable = False, abs, True
    assert (read(), len(traces)) == (1, 1)
    v.trainable = False
    assert (read(), read(), len(traces)) == (0, 0, 2)
    for trainable in (True, False, True):
        v.trainable = trainable
        assert (read(), len(traces)) == (trainable, 2)


@pytest.mark.parametrize(
    "inside",
    [
        refnn.jit,
        refnn.remat,
        lambda f: lambda: refnn.cond(True, f, f),
        lambda f: lambda: refnn.fori_loop(0, 2, lambda *_: f(), jnp.zeros(())),
        lambda f: lambda: refnn.vmap(lambda x: x * f())(jnp.ones(1))[0],
    ],
    ids=["jit", "remat", "cond", "loop", "vmap"],
)
def test_an_attribute_is_followed_from_a_trace_within_a_trace(inside):
    v = Variable(2.0)
    inner = inside(lambda: v * v.trainable)
    assert inner() == 2  # so that a jitted one is only replayed from here on
    outer = refnn.jit(lambda: inner())
    assert outer() == 2
    v.trainable = False
    assert outer() == 0


def test_a_jitted_function_that_sets_an_attribute():
    v = Variable(2.0)

    def frozen_for_a_while():
        v.trainable = False
        y = v * v.trainable
        v.trainable = True
        return y + v * v.trainable

    step, traces = counted(frozen_for_a_while)
    assert (step(), step(), len(traces)) == (2, 2, 1)
    freeze = refnn.jit(lambda: setattr(v, "trainable", False))
    for _ in range(2):
        v.trainable = True
        freeze()
        assert not v.trainable


@pytest.mark.parametrize(
    ("name", "value"),
    [("name", "w:0"), ("aggregation", "sum"), ("synchronization", "none"), ("precision", 2)],
)
def test_every_option_is_followed_through_views_and_handles(name, value):
    quantized = QuantizedVariable(Variable(1.0), jnp.sign)
    check = refnn.jit(lambda: getattr(quantized, name) == value)
    assert not check()
    setattr(create_autocast_variable(quantized.assign(2.0)), name, value)
    assert check()


def test_jit_follows_a_quantizer_and_takes_an_equal_one_for_the_same():
    w = QuantizedVariable(Variable(0.25), quant.SteSign())
    read, traces = counted(w.value)
    with quantized_scope(True):
        assert read() == 1
        w.quantizer = quant.SteSign()
        assert (read(), len(traces)) == (1, 1)
        w.quantizer = jnp.negative
        assert read() == -0.25
        w.quantizer = None
        assert read() == 0.25


def test_jit_follows_a_fixed_loss_scale():
    optimizer = mixed_precision.LossScaleOptimizer(
        optim.SGD(1.0), scale := mixed_precision.LossScale(2, dynamic=False)
    )
    scaled = refnn.jit(optimizer.get_scaled_loss)
    assert scaled(1.0) == 2
    scale.initial = 8
    assert scaled(1.0) == 8


@pytest.mark.parametrize("run", [lambda f: f, refnn.jit])
def test_a_subclass_may_repeat_the_backward_pass_in_a_loop(run):
    class Doubling(GradientTape):
        """Doubles the seed until the gradient reaches 20."""

        def _differentiate(self, targets, seeds, sources):
            def step(carry):
                return 2 * carry[0], self._backward(targets, [carry[0]], sources)

            start = seeds[0], [jnp.zeros(())]
            return refnn.while_loop(lambda carry: carry[1][0] < 20, step, start)[1]

    v = Variable(3.0)

    def gradient():
        with Doubling() as tape:
            y = v * v
        return tape.gradient(y, v)

    assert run(gradient)().item() == 24


def test_a_used_tape_and_a_dropped_variable_free_their_arrays():
    v = Variable([1.0])
    with GradientTape() as tape:
        y = jnp.exp(v)
        z = y * y
    references = [weakref.ref(x) for x in (y, v.value())]
    tape.gradient(z, v)
    del y
    assert references[0]() is None
    del tape, v
    assert references[1]() is None


def test_threads_lose_no_update():
    v, interval = Variable(0), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: v.assign_add(1), range(400)))
    finally:
        sys.setswitchinterval(interval)
    assert int(v) == 400


def test_a_traced_negative_index_raises_and_writes_nothing():
    v = Variable([1.0, 2.0])
    with pytest.raises(IndexError):
        refnn.jit(lambda i: v.scatter_add(IndexedSlices(1.0, i)))(-1)
    assert v.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda v: v.assign(jnp.ones(2, "float16")), ValueError, "'w:0' stores float32.*astype"),
        (lambda v: v.assign(1.0), ValueError, r"needs a value of shape \(2,\), not \(\)"),
        (lambda v: v.assign(None), TypeError, "holds an array of numbers"),
        (lambda v: v.update(lambda x: x[0]), ValueError, r"shape \(2,\), not \(\)"),
        (lambda v: v.scatter_add([1.0]), TypeError, "IndexedSlices"),
        (lambda v: v.sparse_read([-1]), IndexError, "count from 0, but got -1"),
        (lambda v: v.sparse_read([0.5]), TypeError, "must be integers"),
        (lambda v: v.gather_nd([[0, 0]]), ValueError, "from 1 to 1"),
        (lambda v: v.__setitem__(0, 1.0), TypeError, "v.assign"),
        (lambda _: Variable(1, "uint8").assign(np.int64(300)), OverflowError, "300 doesn't fit"),
        (lambda _: Variable(1.0, aggregation="max"), ValueError, "none, sum, mean"),
        (lambda _: Variable(1.0, constraint=3), ValueError, "function"),
        (lambda v: GradientTape().gradient(v, v), RuntimeError, "with tape:"),
        (lambda _: GradientTape().reset(), ValueError, "inside the block"),
    ],
)
def test_errors_name_the_cause(mistake, error, words):
    v = Variable([1.0, 2.0], name="w")
    with pytest.raises(error, match=words):
        mistake(v)
    assert v.tolist() == [1, 2]


def test_a_variable_made_under_eval_shape_has_its_value():
    made = []
    refnn.eval_shape(lambda: made.append(Variable(2 * jnp.arange(3.0) + jnp.ones(3))))
    assert made[0].numpy().tolist() == [1, 3, 5]
    with pytest.raises(ValueError, match="depends on a traced argument"):
        refnn.eval_shape(lambda x: Variable(2 * x), 1.0)
