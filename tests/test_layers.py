"""What the layers' clauses leave out: messages, attributes, and the operations that they use."""

import numpy as np
import pytest

import refnn as hk
from refnn import numpy as jnp
from refnn.initializers import Identity, VarianceScaling


def norm(**options):
    return hk.BatchNorm(True, True, 0.9, **options)


MISTAKES = {
    r"(?s)0-d input.*x\[\.\.\., None\].*'head'": lambda: hk.Linear(1, name="head")(1.0),
    r"'batch_norm/~/mean_ema/average'.*initialize in training mode": lambda: norm()([[1.0]], False),
    "create_scale=False": lambda: norm()([[1.0]], True, scale=2.0),
    "create_offset=True": lambda: hk.BatchNorm(True, False, 0.9, offset_init=jnp.ones),
    "Leave out `cross_replica_axis`": lambda: norm(cross_replica_axis_index_groups=[[0]]),
    "'NHCW'.*'NCHW'": lambda: norm(data_format="NHCW"),
    r"(?s)axis 2 is out of bounds.*'batch_norm'": lambda: norm(axis=[2])([[1.0]], True),
    "zero_debias=False": lambda: hk.ExponentialMovingAverage(0.9, warmup_length=1),
    r"\[0, 1\), not nan": lambda: hk.dropout(hk.next_rng_key(), float("nan"), 1.0),
    "axis 1 is out of bounds": lambda: hk.dropout(hk.next_rng_key(), 0.5, [1.0], [1]),
    "Pass both": lambda: hk.nets.MLP([1])([1.0], 0.5),
    "Call it, then reverse it": lambda: hk.nets.MLP([1]).reverse(),
    "'fan'.*'fan_in'": lambda: VarianceScaling(mode="fan"),
    r"(?s)Identity makes matrices.*'linear'": lambda: hk.Linear(1, b_init=Identity())([1.0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_cause(message):
    with hk.new_context(rng=0), pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_attributes():
    with hk.new_context(rng=0):
        mlp, batch_norm = hk.nets.MLP(iter([3, 2])), norm(data_format="NCHW")
        assert [layer.input_size for layer in mlp.layers] == [None, None]
        mlp(jnp.ones(5))
    assert [(layer.input_size, layer.output_size) for layer in mlp.layers] == [(5, 3), (3, 2)]
    assert (mlp.output_size, mlp.w_init, mlp.layers[0].b_init) == (2, None, jnp.zeros)
    assert (batch_norm.channel_index, batch_norm.var_ema.decay) == (1, 0.9)


@pytest.mark.parametrize(("data_format", "transposes"), [("NHWC", 0), ("NCHW", 2)])
def test_batch_norm_is_one_composite(data_format, transposes):
    model = hk.transform_with_state(lambda x: norm(data_format=data_format)(x, True))
    x = jnp.ones([2, 3, 4, 5])
    listing = str(hk.make_program(model.apply)(*model.init(None, x), None, x))
    assert (listing.count("batch_norm"), listing.count("transpose")) == (1, transposes)


def test_64_bits_are_kept_when_enabled():
    with hk.enable_x64(), hk.new_context(rng=0) as context:
        y = norm()(hk.nets.MLP([2])(np.arange(6.0).reshape(2, 3)), True)
    assert {x.dtype.name for x in hk.tree.leaves([y, context.collect_params()])} == {"float64"}
