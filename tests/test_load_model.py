"""`load_model`'s errors and limits, and `refnn inspect` on a model."""

import base64
import marshal
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from refnn import checkpoint, cli, transform_with_state
from refnn.checkpoint.layout import Unreadable
from refnn.checkpoint.models.loading import Network
from refnn.checkpoint.models.reader import Reader
from refnn.checkpoint.models.values import decode
from refnn.conformance.cases import foreign_files
from refnn.conformance.cases.keras_records import entry, write

DIGITS = Path(__file__).parent.parent / "examples" / "larq_digits.h5"


def layer(kind, name="it", **options):
    return {"class_name": kind, "config": {"name": name, "trainable": True, **options}}


def chain(*layers, name="chain"):
    return layer("Sequential", name, layers=list(layers))


def read(config, version=(3, 16), **custom):
    return Reader(version, custom, lambda name: False).model(decode(config))


def calling(inner, times, name):
    """A functional model, as Keras 2 states it, that calls `inner` this often."""
    nodes = [[["x", 0, 0, {}]]] + [[["inner", i, 0, {}]] for i in range(times - 1)]
    layers = [layer("InputLayer", "x") | {"name": "x", "inbound_nodes": []}]
    layers.append(inner | {"name": "inner", "inbound_nodes": nodes})
    ends = dict(input_layers=[["x", 0, 0]], output_layers=[["inner", times - 1, 0]])
    return layer("Functional", name, layers=layers, **ends)


@pytest.mark.parametrize(
    ("refused", "named"),
    [
        (layer("UpSampling2D", interpolation="bicubic"), "interpolation='bicubic'"),
        (layer("BatchNormalization", renorm=True), "renorm=True"),
        (layer("Dense", units="many"), "units='many'"),
        (layer("Dense"), "units"),
        (layer("Dense", units=1, activation="os.system"), "activation 'os.system'"),
        (layer("Dense", units=1, activation=layer("PReLU")), "activation 'PReLU'"),
        (layer("Dense", units=1, dtype="int4_from_float32"), "int4_from_float32"),
        (layer("Dense", units=1, kernel_quantizer="ste_sign"), "kernel_quantizer"),
        (layer("Dense", units=1, bias_constraint=layer("Mine")), "constraint 'Mine'"),
        (layer("QuantDense", units=1, input_quantizer=layer("SteSign", gain=2)), "gain"),
        (layer("Dense", units=1) | {"module": "mine"}, "class 'Dense'"),
        (layer("RNN", cell=layer("Dense", units=1)), "Dense can't be a cell"),
        (layer("TFOpLambda", function="io.write_file"), "tf.io.write_file"),
        (layer("InputLayer", ragged=True), "ragged=True"),
        (layer("\x1b[2J"), r"\\x1b\[2J"),
    ],
)
def test_a_refusal_names_the_layer_the_cause_and_the_repair(refused, named):
    with pytest.raises(Unreadable, match=rf"layer 'it'.*{named}.*custom_objects=\{{'it'"):
        read(chain(refused))


def test_a_subclassed_model_is_refused():
    with pytest.raises(Unreadable, match="'Mine'.*load_keras"):
        read(layer("Mine"))


def test_an_argument_of_a_call_is_refused():
    model = calling(layer("Flatten"), 1, "model")
    model["config"]["layers"][1]["inbound_nodes"][0][0][3] = {"sideways": True}
    with pytest.raises(Unreadable, match="sideways"):
        read(model, (2, 15))


X = np.float32([[1, -2], [3, 5]])


def tf(function):
    return layer("TFOpLambda", function=function)


def op(kind, **options):
    return {"class_name": kind, "config": options}


@pytest.mark.parametrize(
    ("called", "x", "kwargs", "expected"),
    [
        (op("Softmax", axis=None), X, {}, special.softmax(X)),
        (op("LogSoftmax", axis=None), X, {}, special.log_softmax(X)),
        (tf("nn.softmax"), X, dict(axis=None), special.softmax(X, -1)),
        (tf("nn.log_softmax"), X, dict(axis=None), special.log_softmax(X, -1)),
        (tf("math.reduce_mean"), np.int32([[1, -4], [3, 4]]), dict(axis=1), np.int32([-1, 3])),
        (tf("math.reduce_sum"), np.int8([[100, 100]]), dict(axis=1), np.int8([-56])),
        (tf("math.reduce_prod"), np.int8([[16, 9]]), dict(axis=1), np.int8([-112])),
        (tf("where"), np.array([True, False]), dict(x=X, y=-X), np.float32([[1, 2], [3, -5]])),
        (
            tf("compat.v1.where"),
            np.array([True, False]),
            dict(x=X, y=-X),
            X * np.float32([[1], [-1]]),
        ),
        (tf("compat.v1.floor_div"), X, dict(y=2), X // 2),
        (tf("clip_by_value"), X, dict(clip_value_min=2, clip_value_max=0), X * 0 + 2),
        (op("Clip", x_min=2, x_max=0), X, {}, X * 0 + 2),
        (tf("math.truediv"), np.int32([[1]]), dict(y=3), np.float64([[1 / 3]])),
        (tf("math.truediv"), np.int16([[1]]), dict(y=3), np.float32([[1 / 3]])),
        (op("TrueDivide"), np.int32([[1]]), dict(x2=3), np.float32([[1 / 3]])),
        (op("Floor"), np.int32(X), {}, X),
        (op("Ceil"), np.int32(X), {}, X),
        (op("Prod", axis=1, keepdims=False, dtype=None), X, {}, np.float32([-2, 15])),
        (op("HardShrink", threshold=2), X, {}, np.float32([[0, 0], [3, 5]])),
        (op("SoftShrink", threshold=2), X, {}, np.float32([[0, 0], [1, 3]])),
        (op("Sparsemax", axis=0), X / 8, {}, np.float32([[6, 1], [10, 15]]) / 16),
        (op("Squareplus", b=2), X, {}, (X + np.sqrt(X * X + 2)) / 2),
        (op("Tile", repeats=2), X, {}, np.tile(X, 2)),
    ],
)
def test_a_function_means_what_its_own_library_does(called, x, kwargs, expected):
    model = calling(called, 1, "model")
    source, inner = model["config"]["layers"]
    source["config"]["dtype"], inner["inbound_nodes"][0][0][3] = x.dtype.name, kwargs
    y, _ = transform_with_state(Network(read(model, (2, 15)))).apply({}, {}, None, x)
    np.testing.assert_allclose(y, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(("version", "axes"), [((2, 15), (0, 1)), ((3, 16), 0)])
def test_the_batch_of_a_time_distributed_layer(version, axes):
    config = chain(layer("TimeDistributed", layer=layer("Softmax", "inner", axis=0)))
    x = np.arange(12, dtype="float32").reshape(2, 3, 2) / 4
    y, _ = transform_with_state(Network(read(config, version))).apply({}, {}, None, x)
    np.testing.assert_allclose(y, special.softmax(x, axes), rtol=1e-6)


def nested(wrap, depth):
    config = layer("Flatten")
    for level in range(depth):
        config = wrap(config, f"level_{level}")
    return config


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: chain(*[layer("Flatten")] * 10_001), "10,000"),
        (lambda: nested(lambda x, name: chain(x, name=name), 17), "16 levels"),
        (lambda: nested(lambda x, _: [x], 101), "100 levels"),
        (lambda: nested(lambda x, name: calling(x, 10, name), 12), "20,000 times"),
        (lambda: chain(layer("Rescaling", scale=[1] * 2_000_001)), "2,000,000 values"),
    ],
)
def test_limits(make, limit):
    with pytest.raises(Unreadable, match=limit):
        read(make(), (2, 15))


def test_a_long_chain_needs_no_recursion():
    assert len(read(calling(layer("Flatten"), 2000, "model"), (2, 15)).nodes) == 2000


def test_names_that_differ_keep_paths_that_differ():
    model = read(chain(*(layer("Flatten", name) for name in ["a.b", "a-b", "a_b", "1", "chain"])))
    assert len({x.site.path for x in model.walk()}) == 6


def test_weights_alone_are_no_model(tmp_path):
    (tmp_path / "f").write_bytes(foreign_files.keras_h5({"a": {"a/kernel:0": np.ones(1)}}, ""))
    with pytest.raises(ValueError, match="no config.*load_keras"):
        checkpoint.load_model(tmp_path / "f")


def test_a_weight_that_the_config_lacks_is_not_dropped(tmp_path):
    def edit(config):
        entry(config, "dense")["config"]["use_bias"] = False

    with pytest.raises(ValueError, match="'dense' needs kernel, but has '0', '1'"):
        checkpoint.load_model(write(tmp_path, "transformer_2.keras", edit))


@pytest.mark.parametrize("where", ["layer", "Lambda", "activation", "kernel_constraint"])
def test_a_config_imports_and_runs_nothing(where, tmp_path, monkeypatch):
    source = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (tmp_path / "payload.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    code = base64.b64encode(marshal.dumps(compile(source, "", "exec"))).decode()
    named = {"module": "payload", "class_name": "function", "config": "run"}
    layers = {
        "layer": layer("Dense", units=1) | {"module": "payload"},
        "Lambda": layer("Lambda", function={"class_name": "__lambda__", "config": {"code": code}}),
    }
    with pytest.raises(Unreadable, match="custom_objects"):
        read(chain(layers.get(where) or layer("Dense", units=1, **{where: named})))
    assert not (tmp_path / "ran").exists()


def test_a_class_is_no_custom_object():
    with pytest.raises(TypeError, match="functions"):
        checkpoint.load_model(DIGITS, {"Dense": dict})


def test_wrong_inputs_and_training_what_is_for_inference(tmp_path):
    def edit(config):
        entry(config, "dropout").update(class_name="RandomZoom")

    apply, params, state = checkpoint.load_model(write(tmp_path, "transformer_2.keras", edit))
    x = np.ones((2, 3), "int32")
    with pytest.raises(TypeError, match=r"\['input_1'\], but got 2.*by keyword"):
        apply(params, state, None, x, True)
    with pytest.raises(ValueError, match=r"x\[None\]"):
        apply(params, state, None, x[0])
    with pytest.raises(NotImplementedError, match="RandomZoom.*only for inference"):
        apply(params, state, 0, x, is_training=True)


@pytest.mark.parametrize(
    ("shape", "ending"),
    [((8, 8, 1), " For a single example, write `x[None]`."), ((2, 28, 28, 1), "")],
)
def test_an_input_of_the_wrong_size_is_named_as_the_cause(shape, ending):
    apply, params, state = checkpoint.load_model(
        Path(__file__).parents[1] / "examples/larq_digits.h5"
    )
    with pytest.raises(ValueError) as raised:
        apply(params, state, None, np.ones(shape))
    said = f"(None, 8, 8, 1), with a batch axis first, but got {shape}.{ending}"
    assert raised.value.__notes__[-1].endswith(said)


def test_inspect_shows_each_weight_with_its_bits(capsys):
    assert cli.main(["inspect", str(DIGITS)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "conv QuantConv2D (None, 4, 4, 32) kernel float32 (3, 3, 24, 32) 1 params" in lines
    assert "moving_mean float32 (32,) 32 state" in lines
    binary, others = 9 * 24 + 9 * 24 * 32 + 512 * 10, 3 * 24 + 3 * 32 + 4 * 10
    count, packed = binary + others, binary // 8 + 4 * others
    assert lines[-1] == f"{count:,} weights in {4 * count:,} bytes, or {packed:,} at their bits"


def test_inspect_lists_the_arrays_of_a_model_that_is_refused(tmp_path, capsys):
    def edit(config):
        entry(config, "dropout").update(class_name="Lambda")

    assert cli.main(["inspect", str(write(tmp_path, "transformer_2.keras", edit))]) == 0
    shown = capsys.readouterr().out
    assert "dense/kernel" in shown and "holds code" in shown
