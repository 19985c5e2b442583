"""The stack layers' error messages, their place among refnn's other parts, and their vectors."""

import inspect
import pickle
from functools import partial

import numpy as np
import pytest

import refnn
from refnn import conformance
from refnn import stack as tl

KEY = refnn.random.PRNGKey(0)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("layer", "inputs", "repair"),
    [
        (tl.Dense(2), ones(), "0-d input"),
        (tl.Flatten(), ones(3), "Lower `n_axes_to_keep`"),
        (tl.BatchNorm(0), ones(2, 3, dtype=np.int32), r"ToFloat\(\)"),
        (tl.Conv(2, (2, 2)), ones(4, 4, 1), r"x\[None\]"),
        (tl.MaxPool(), ones(1, 4, 1), "one size for each spatial axis"),
        (tl.LSTM(3), ones(1, 2, 4), r"Dense\(3\)"),
        (tl.GRU(3), ones(2, 3), r"\[batch, time, features\]"),
        (tl.ShiftRight(), ones(3), r"\[batch, time, ...\]"),
        (tl.PaddingMask(), ones(3), "bs"),
        (tl.PositionalEncoding(2), ones(1, 3, 4), "Raise `max_len`"),
        (tl.PureAttention(3), (ones(1, 2, 4),) * 3 + (ones(1, 1, 1, 2),), "among 3 heads"),
        (tl.L2Loss(), (ones(2, 1), ones(2), ones(2)), "must have one shape"),
    ],
)
def test_bad_input_shows_the_repair(layer, inputs, repair):
    with pytest.raises(tl.LayerError, match=repair):
        layer.init(tl.signature(inputs))
        layer(inputs)


@pytest.mark.parametrize(
    "layer", [tl.Dense(2), tl.Embedding(3, 2), tl.LayerNorm(), tl.PositionalEncoding(), tl.LSTM(2)]
)
def test_a_call_before_init_says_so(layer):
    with pytest.raises(tl.LayerError, match="Call `init"):
        layer(ones(1, 2, 2, dtype=np.int32))


def test_decoding_another_batch_size():
    layer = tl.CausalAttention(4, 2, max_inference_length=3, mode="predict")
    layer.init(tl.ShapeDtype((2, 1, 4)))
    with pytest.raises(tl.LayerError, match="the batch size that you will decode"):
        layer(ones(1, 1, 4))


@pytest.mark.parametrize("sync", [False, True])
def test_replicas_draw_alike_only_with_sync(sync):
    strategy = refnn.distribute.MirroredStrategy(["cpu:0", "cpu:1"])
    layer, keys = tl.RandomUniform(sync=sync), refnn.random.split(KEY)
    draws = strategy.run(lambda key: layer.pure_fn((), (), (), key[0])[0], (strategy.split(keys),))
    expected = [refnn.random.uniform(keys[0 if sync else i]).item() for i in range(2)]
    assert [draw.item() for draw in strategy.local_results(draws)] == expected


def test_layers_reach_the_composites_that_modules_use():
    network = tl.Serial(
        tl.LayerNorm(), tl.CausalAttention(4), tl.BatchNorm((0, 1)), tl.Dropout(0.5)
    )
    weights, state = network.init(tl.ShapeDtype((2, 3, 4)))
    program = str(refnn.make_program(network.pure_fn)(ones(2, 3, 4), weights, state, KEY))
    for op in ("layer_norm", "attention", "batch_norm", "dropout"):
        assert f"= {op}(" in program


@pytest.mark.parametrize(
    ("model", "name", "wrong"),
    [
        ("mlp", "BatchNorm", {"epsilon": 1e-4}),
        ("cnn", "BatchNorm", {"epsilon": 1e-3}),  # its variances are several times the MLP's
        ("transformer", "LayerNorm", {"epsilon": 1e-4}),
        ("lstm", "CategoryCrossEntropy", {"label_smoothing": 1e-3}),
    ],
)
def test_the_bounds_catch_a_wrong_constant(monkeypatch, model, name, wrong):
    monkeypatch.setattr(tl, name, partial(getattr(tl, name), **wrong))
    report = conformance.run(
        ["reference"], k=f"test_stack_models.py and TL-25 and eager-{model}", workers=0
    )
    assert any("out of bounds" in case.message for case in report.cases if not case.ok)


@pytest.mark.parametrize("metric", [tl.CategoryAccuracy, tl.CategoryCrossEntropy])
def test_a_column_of_labels_is_named_as_the_cause(metric):
    with pytest.raises(tl.LayerError, match="labels of shape"):
        metric()((ones(3, 3), ones(3, 1, dtype=np.int32)))


@pytest.mark.parametrize(
    ("metric", "shapes"),
    [
        (tl.BinaryCrossEntropy, [(3, 1), (3,)]),
        (tl.WeightedCategoryCrossEntropy, [(3, 2), (3,), (3, 1)]),
        (tl.WeightedSum, [(3,), (3, 1)]),
    ],
)
def test_a_column_is_not_paired_with_every_row(metric, shapes):
    with pytest.raises(tl.LayerError, match="Reshape"):
        metric()([ones(*shape) for shape in shapes])


# What the required parameters of the layers and initializers get, by name.
ARGUMENTS = dict(
    n_units=4, vocab_size=3, d_feature=4, filters=2, kernel_size=(2, 2), indices=[0], chunk_size=1,
    layer=tl.LSTMCell(4), forward_layer=tl.Dense(2), layers=[tl.Dup()], cond=tl.Sum(), spec="ab",
    true=tl.Relu(), specification="a->a", initializer=tl.OrthogonalInitializer(), name="Abs",
    f=abs, forward_fn=abs, out_dim=-1, in_dim=-2, scale=1, mode="fan_in", distribution="normal",
    fn=refnn.nn.relu, n_heads=2, candidate_transform=tl.Relu, q_layer=tl.Relu(), k_layer=tl.Relu(),
    v_layer=tl.Relu(), final_layer=tl.Relu(), qkv_attention_layer=tl.DotProductCausalAttention(),
)  # fmt: skip
MAKERS = [name for name in tl.__all__ if name[0].isupper() and "_" not in name]
MAKERS = sorted({*MAKERS, "from_module"} - {"LayerError", "ShapeDtype"})


@pytest.mark.parametrize("name", MAKERS)
def test_every_layer_and_initializer_pickles(name):
    maker = getattr(tl, name)
    parameters = inspect.signature(maker).parameters.values()
    required = [p for p in parameters if p.default is p.empty]
    if required and required[0].kind is required[0].VAR_POSITIONAL:
        made = maker(tl.ReversibleSwap(), tl.ReversibleSwap())
    else:
        made = maker(**{p.name: ARGUMENTS[p.name] for p in required})
    twin = pickle.loads(pickle.dumps(made))
    if isinstance(made, tl.Layer):
        assert (type(twin), repr(twin)) == (type(made), repr(made))
    else:
        assert twin((2, 3), KEY).tolist() == made((2, 3), KEY).tolist()


def test_a_pickled_decoder_goes_on_where_it_was():
    layer = tl.Serial(
        tl.Embedding(5, 4),
        tl.PositionalEncoding(8, mode="predict"),
        tl.Residual(tl.LayerNorm(), tl.CausalAttention(4, 2, 0.0, 8, mode="predict"), tl.Gelu()),
        tl.LSTM(4, mode="predict"),
    )
    token = ones(1, 1, dtype=np.int32)
    layer.init(tl.signature(token))
    first = layer(token).tolist()
    twin = pickle.loads(pickle.dumps(layer))
    assert twin(token).tolist() == layer(token).tolist() != first


def test_running_averages_that_a_file_has_in_16_bits_load_as_float32(tmp_path):
    layer, x = tl.BatchNorm(0), ones(2, 1)
    weights, (mean, variance, count) = layer.init(tl.signature(x))
    state = [(mean + 3).astype("bfloat16"), variance.astype("float16"), count]
    refnn.checkpoint.save(tmp_path / "model", {"flat_weights": list(weights), "flat_state": state})
    state = layer.init_from_file(tmp_path / "model")[1]
    assert [(str(x.dtype), x.item()) for x in state] == [
        ("float32", 3),
        ("float32", 1),
        ("int32", 0),
    ]
