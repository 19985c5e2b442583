"""What the layers' clauses leave out: messages, attributes, and the operations that they use."""

import numpy as np
import pytest

import refnn as hk
from refnn import numpy as jnp
from refnn.initializers import Identity, VarianceScaling


def norm(**options):
    return hk.BatchNorm(True, True, 0.9, **options)


def attend(*inputs):
    return hk.MultiHeadAttention(2, 3, w_init=VarianceScaling())(*map(jnp.ones, inputs))


MISTAKES = {
    r"(?s)0-d input.*x\[\.\.\., None\].*'head'": lambda: hk.Linear(1, name="head")(1.0),
    r"'batch_norm/~/mean_ema/average'.*initialize in training mode": lambda: norm()([[1.0]], False),
    "create_scale=False": lambda: norm()([[1.0]], True, scale=2.0),
    "create_offset=True": lambda: hk.BatchNorm(True, False, 0.9, offset_init=jnp.ones),
    "need the name of their `cross_replica_axis`": lambda: norm(
        cross_replica_axis_index_groups=[[0]]
    ),
    "'NHCW'.*'NCHW'": lambda: norm(data_format="NHCW"),
    r"(?s)axis 2 is out of bounds.*'batch_norm'": lambda: norm(axis=[2])([[1.0]], True),
    "zero_debias=False": lambda: hk.ExponentialMovingAverage(0.9, warmup_length=1),
    r"\[0, 1\), not nan": lambda: hk.dropout(hk.next_rng_key(), float("nan"), 1.0),
    "axis 1 is out of bounds": lambda: hk.dropout(hk.next_rng_key(), 0.5, [1.0], [1]),
    "Pass both": lambda: hk.nets.MLP([1])([1.0], 0.5),
    "Call it, then reverse it": lambda: hk.nets.MLP([1]).reverse(),
    "'fan'.*'fan_in'": lambda: VarianceScaling(mode="fan"),
    r"(?s)Identity makes matrices.*'linear'": lambda: hk.Linear(1, b_init=Identity())([1.0]),
    r"(?s)axes \(1,\).*float32\[1\].*'layer_norm'": lambda: hk.LayerNorm(1, True, True)([1.0]),
    r"1 channels of float32\[1,1\].*0 equal groups": lambda: hk.GroupNorm(0)([[1.0]]),
    "`n_steps` is 0": lambda: hk.SpectralNorm(n_steps=0),
    "(?s)ignore_regex.*'sn_params_tree/a__b'": lambda: hk.SNParamsTree()({"a": {"b": [1.0]}}),
    r"\[vocab_size, embed_dim\], not float32\[1\]": lambda: hk.Embed(embedding_matrix=[1.0]),
    r"bool\[4,4\].*\(2, 4, 4\).*mask\[None\]": lambda: attend([4, 5], [4, 5], [4, 5], [4, 4]),
    r"one length.*\[3,5\] and float32\[2,5\]": lambda: attend([4, 5], [3, 5], [2, 5]),
    r"(?s)\(3,\) of float32\[0,3\].*'reshape'": lambda: hk.Reshape([2])(jnp.ones([0, 3])),
    r"\[-7\].*float32\[1,1\]": lambda: hk.Bias(bias_dims=[-7])([[1.0]]),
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
    program = str(hk.make_program(model.apply)(*model.init(None, x), None, x))
    assert (program.count("batch_norm"), program.count("transpose")) == (1, transposes)


def test_64_bits_are_kept_when_enabled():
    with hk.enable_x64(), hk.new_context(rng=0) as context:
        y = norm()(hk.nets.MLP([2])(np.arange(6.0).reshape(2, 3)), True)
    assert {x.dtype.name for x in hk.tree.leaves([y, context.collect_params()])} == {"float64"}


def operations(f, x):
    model, key = hk.transform(f), hk.random.PRNGKey(0)
    program = hk.make_program(model.apply)(model.init(key, x), key, x)
    return [equation.op.name for equation in program.equations]


def test_layer_norm_of_the_last_axis_is_one_composite():
    found = operations(lambda x: hk.LayerNorm(-1, True, True)(x), jnp.ones([2, 3, 4]))
    assert found == ["reshape", "shrink_rows", "layer_norm", "reshape"]


def test_attention_is_one_composite():
    found = operations(lambda _: attend([2, 4, 5], [2, 4, 5], [2, 4, 5]), 0)
    assert (found.count("attention"), found.count("exp")) == (1, 0)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("rate", [1e-9, 0.1, 0.5, 0.999])
def test_dropout_is_a_composite_where_the_mask_is_the_same(rate, x64):
    x, key = jnp.ones([100, 100], "float16"), hk.random.PRNGKey(7)
    with hk.enable_x64(x64):
        assert ("dropout" in operations(lambda x: hk.dropout(key, rate, x), x)) != x64
        kept = hk.random.bernoulli(key, 1 - rate, x.shape)
        np.testing.assert_array_equal(hk.dropout(key, rate, x) != 0, kept)


def test_a_cached_program_names_the_embedding_and_keeps_the_cause():
    model = hk.transform(lambda ids: hk.Embed(5, 3, name="words")(ids))
    params, apply = model.init(0, [0]), hk.jit(model.apply)
    apply(params, None, jnp.array([4]))
    with pytest.raises(IndexError, match="'words'") as caught:
        apply(params, None, jnp.array([17]))
    assert "17" in str(caught.value.__cause__)
