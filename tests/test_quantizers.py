"""The sign on every 16-bit float, quantizers of one's own, and what the errors say."""

import contextlib
import copy
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import refnn
from refnn import numpy as jnp
from refnn import optim, quant
from refnn.conformance.compare import assert_identical, assert_within
from refnn.mixed_precision import LossScaleOptimizer
from refnn.variables import QuantizedVariable, Variable, quantized_scope


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_steps_of_every_16_bit_float(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    for f, expected in [(quant.sign, np.where(wide < 0, -1, 1)), (quant.heaviside, wide > 0)]:
        assert_within(f(x), np.where(np.isnan(wide), np.nan, expected), 0)


def test_the_sign_in_64_bits():
    with refnn.enable_x64():
        assert_identical(quant.sign(np.array([-5e-324, -0.0, 5e-324])), np.array([-1.0, 1, 1]))


def test_the_slope_holds_at_every_order():
    def f(x):
        return quant.SteSign()(x) ** 2 / 2

    assert (float(refnn.grad(f)(-0.5)), float(refnn.grad(refnn.grad(f))(-0.5))) == (-1, 1)


def test_a_quantizer_of_ones_own_keeps_the_dtype_and_passes_gradients():
    class Floor(quant.Quantizer):
        def forward(self, x):
            return jnp.floor(x).astype("int32")

    value, gradient = refnn.value_and_grad(Floor())(jnp.asarray(2.5, "float16"))
    assert_identical(value, np.float16(2))
    assert_identical(gradient, np.float16(1))
    assert Floor().precision is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_quantized_view_of_a_copy(clone):
    x = QuantizedVariable(Variable([-0.5, 2.0]), quant.FakeQuant(2))
    y = clone(x)
    x.assign([0, 0])
    with quantized_scope(True):
        assert (y.tolist(), y.precision, y.quantizer) == ([0, 2], 2, x.quantizer)


def test_a_scaled_bop_update_is_not_rounded():
    w, scaled = jnp.array([1.0, 0.25]), optim.chain(optim.bop(0, 1), optim.scale(0.125))
    updates, _ = scaled.update(jnp.array([1.0, -1.0]), scaled.init(w), w)
    assert optim.apply_updates(w, updates).tolist() == [1 - 2 / 8, 0.25 + 0.75 / 8]
    assert_identical(optim.apply_updates(w, refnn.tree.map(jnp.zeros_like, updates)), w)


def test_bop_refuses_a_variable_of_more_bits():
    w = QuantizedVariable(Variable([0.5, -0.25]), quant.SteTern())
    with pytest.raises(ValueError, match="has 2 bits"):
        optim.Bop().apply_gradients([(jnp.ones(2), w)])
    assert w.numpy().tolist() == [0.5, -0.25]


def test_a_warning_names_the_line_of_the_caller():
    with refnn.new_context(), pytest.warns(UserWarning, match="DoReFa") as caught:
        quant.QuantLinear(1, kernel_quantizer="DoReFaQuantizer")
        QuantizedVariable.from_variable(Variable(1.0), quant.DoReFa())
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_bop_update_adds_like_an_array():
    w, bop = np.float32([0.3, -0.7]), optim.bop()
    updates, _ = bop.update(np.float32([1, 1]), bop.init(w), w)
    assert (w + updates).tolist() == (jnp.asarray(w) + updates).tolist() == [-1, -1]


def cases(default):
    return optim.CaseOptimizer(
        (optim.Bop.is_binary_variable, optim.Bop()), default_optimizer=default
    )


@pytest.mark.parametrize("built", [False, True])
def test_state_of_other_cases_changes_no_weight(built):
    weights = [QuantizedVariable(Variable(1.0, name="w"), precision=1), Variable(1.0, name="b")]
    saved, other = cases(optim.SGD(0.5)), cases(optim.Adam(0.5))
    saved.apply_gradients(zip([-1.0, 0.0], weights))
    if built:
        other.build(weights)
    with pytest.raises(ValueError, match="mu/b was not saved"):
        other.restore_later({name: v.value() for name, v in saved.state_variables().items()})
        other.apply_gradients(zip([9.0, 9.0], weights))
    assert [float(w) for w in weights] == [1, 1]


def step_twice_on_different_variables():
    optimizer = optim.CaseOptimizer(default_optimizer=optim.SGD(1.0))
    for name in "ab":
        optimizer.apply_gradients([(1.0, Variable(1.0, name=name))])


@pytest.mark.parametrize(
    ("error", "message", "mistake"),
    [
        (ValueError, "'ste_sing'.*approx_sign.*ste_sign", lambda: quant.get_quantizer("ste_sing")),
        (ValueError, r"instance: `SteSign\(", lambda: quant.get_quantizer(quant.SteSign)),
        (ValueError, "get_quantizer", lambda: QuantizedVariable(Variable(1.0), "ste_sign")),
        (ValueError, "`k_bit`.*positive.*2.5", lambda: quant.DoReFa(2.5)),
        (ValueError, "`clip_value`.*-1", lambda: quant.SteSign(-1)),
        (ValueError, "`clip_value`.*nan", lambda: quant.WeightClip(np.nan)),
        (ValueError, "`threshold_value`", lambda: quant.SteTern("0.1")),
        (ValueError, "SteSign", lambda: quant.FakeQuant(1)),
        (ValueError, "one axis", lambda: quant.FakeQuant(8, axis=(0, 1))),
        (ValueError, "no axis 1", lambda: quant.FakeQuant(8, axis=1)(jnp.ones(3))),
        (TypeError, "SteSign takes floats.*astype", lambda: quant.SteSign()(jnp.arange(3))),
        (NotImplementedError, "define `forward", lambda: quant.Quantizer()(1.0)),
        (ValueError, r"\(1,\), not \(2,\)", lambda: [*map(quant.FlipRatio(), ([1], [1, 1]))]),
        (ValueError, "gamma", lambda: optim.Bop(gamma=2)),
        (ValueError, "threshold", lambda: optim.bop(threshold=-1)),
        (ValueError, "needs the weights", lambda: optim.bop().update(1.0, optim.bop().init(1.0))),
        (TypeError, "default_optimizer=", lambda: optim.CaseOptimizer(optim.Bop())),
        (TypeError, r"Optimizer\(transformation\)", lambda: cases(optim.adam(0.1))),
        (TypeError, "Wrap the whole", lambda: cases(LossScaleOptimizer(optim.SGD(0.1)))),
        (ValueError, "at least one", optim.CaseOptimizer),
        (ValueError, r"no state for \['b:0'\]", step_twice_on_different_variables),
    ],
)
def test_an_error_names_the_repair(error, message, mistake):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.parametrize("mirrored", [False, True])
def test_replicas_that_update_a_flip_ratio_take_one_step(mirrored):
    strategy = refnn.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    with strategy.scope() if mirrored else contextlib.nullcontext():
        flips = quant.FlipRatio()
        flips.build([2])
    for values in ([1, 1], [1, -1], [-1, -1]):
        strategy.run(lambda values=values: flips.update_state(values))
    assert flips.result() == 0.5
