"""The library of stack layers, against formulas in NumPy."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import signal, special

from refnn.conformance.cases.fixtures import ready as ready
from refnn.conformance.cases.stack_models import by_path, outline
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within, ulps

EPS = float(np.finfo(np.float32).eps)


@pytest.fixture
def key(jax):
    return jax.random.PRNGKey(7)


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


def assert_close(actual, expected):
    """For results that take a few dozen roundings of numbers near 1, or near the largest result."""
    assert_within(actual, expected, 64 * EPS * np.abs(expected).max(initial=1))


def assert_drawn(actual, expected):
    assert actual.dtype == np.float32
    assert_within(actual, expected, ulps(expected, np.float32, 8))


def assert_uniform(jax, actual, key, shape, variance):
    limit = math.sqrt(3 * variance)
    assert_within(actual, limit * jax.random.uniform(key, shape, minval=-1), 4 * EPS * limit)


def arrays(tree):
    return [np.asarray(x, np.float64) for x in by_path(tree, "").values()]


@clause("TL-1")
def test_plain_initializers(tl, jax, key):
    assert_drawn(tl.RandomNormalInitializer()((9, 4), key), 0.01 * jax.random.normal(key, (9, 4)))
    assert_uniform(jax, tl.RandomUniformInitializer(3.0)((9,), key), key, (9,), variance=3)


@clause("TL-1")
@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (2, 3, 3), (6,)], ids=str)
def test_orthogonal(tl, jax, key, shape):
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(np.asarray(jax.random.normal(key, sorted([rows, columns])[::-1])))
    q = q * np.sign(np.diag(r))
    expected = 2 * (q.T if rows < columns else q).reshape(shape)
    assert_close(tl.OrthogonalInitializer(2.0)(shape, key), expected)


@clause("TL-2")
@pytest.mark.parametrize(
    ("family", "options", "shape", "variance"),
    [
        ("Glorot", {}, (5, 5, 4, 12), 1 / 8),
        ("Glorot", {"scale": 2.0}, (6,), 2 / 6),
        ("LeCun", {"in_dim": 0}, (5, 4, 12), 1 / 5),
        ("Kaiming", {}, (4, 12), 2 / 4),
        ("Kaiming", {"param": 0.75}, (4, 12), 2 / 1.25 / 4),
    ],
)
def test_scaled_initializers(tl, jax, key, family, options, shape, variance):
    drawn = getattr(tl, f"{family}NormalInitializer")(**options)(shape, key)
    assert_drawn(drawn, math.sqrt(variance) * jax.random.normal(key, shape))
    drawn = getattr(tl, f"{family}UniformInitializer")(**options)(shape, key)
    assert_uniform(jax, drawn, key, shape, variance)


@clause("TL-2")
@pytest.mark.parametrize("bad", [(0, "fan_in", "normal"), (1, "fan", "normal"), (1, "fan_in", "")])
def test_bad_scaling(tl, key, bad):
    with pytest.raises(ValueError):
        tl.ScaledInitializer(-1, -2, *bad)((2, 2), key)


@clause("TL-2")
def test_truncated_normal(tl, jax, key):
    drawn = tl.ScaledInitializer(-1, -2, 2.0, "fan_out", "truncated_normal")((3, 8), key)
    assert_drawn(drawn, jax.random.truncated_normal(key, -2, 2, (3, 8)) * (0.5 / 0.8796256610))


@clause("TL-3")
def test_dense(tl, jax, key, ready, normal):
    x, (w_key, b_key) = normal(2, 5, 4), jax.random.split(key)
    layer = ready(tl.Dense(8), x)
    w, b = layer.weights
    assert str(layer) == "Dense_8"
    assert_uniform(jax, w, w_key, (4, 8), variance=1 / 6)
    assert_drawn(b, 1e-6 * jax.random.normal(b_key, (8,)))
    layer.weights = w, b = np.asarray(w), normal(8)
    assert_close(layer(x), x @ w + b)

    bare = ready(tl.Dense(8, use_bias=False, use_bfloat16=True), x)
    assert_identical(bare.weights, w.astype(bfloat16))
    assert_close(bare(x), x @ w.astype(bfloat16).astype(np.float32))


@clause("TL-3")
@pytest.mark.parametrize("weights", [(), np.ones((2, 2), np.float32)], ids=["none", "bare"])
def test_dense_without_a_pair(tl, normal, weights):
    with pytest.raises(tl.LayerError):
        tl.Dense(2)(normal(2), weights=weights)


@clause("TL-4")
def test_embedding(tl, jax, key, ready):
    ids = np.array([[0, 3], [-1, 9]], np.int32)
    layer = ready(tl.Embedding(5, 3), ids)
    assert str(layer) == "Embedding_5_3"
    assert_uniform(jax, layer.weights, key, (5, 3), variance=1 / 3)
    assert_identical(layer(ids), np.asarray(layer.weights)[[[0, 3], [0, 4]]])
    short = ready(tl.Embedding(5, 3, use_bfloat16=True), ids)
    assert_identical(short(ids), np.asarray(layer(ids)).astype(bfloat16).astype(np.float32))


@clause("TL-5")
@pytest.mark.parametrize(("shared", "shape"), [(None, (3, 4, 5)), ([0, -1], (1, 4, 1))])
def test_dropout(tl, jax, key, ready, normal, shared, shape):
    x, kept = normal(3, 4, 5), np.asarray(jax.random.bernoulli(key, 0.75, shape))
    assert_close(tl.Dropout(0.25, shared)(x, rng=key), x * kept / 0.75)
    layer = ready(tl.Dropout(0.25, shared, mode="eval"), x)
    assert layer(x) is x
    assert (layer.weights, float(layer.state)) == ((), 0.25)


@clause("TL-5")
def test_dropping_everything(tl, normal):
    with pytest.raises(tl.LayerError, match="rate"):
        tl.Dropout(1.0)(normal(2))


@clause("TL-6")
def test_layers_with_no_input(tl, jax, key, ready):
    layer = ready(tl.Weights(tl.RandomNormalInitializer(1.0), (3,)), ())
    assert str(layer) == "Weights_(3,)_in0"
    assert_identical(layer(()), jax.random.normal(key, (3,)))
    drawn = tl.RandomUniform(2.0, 5.0, (3,))((), rng=key)
    assert_identical(drawn, jax.random.uniform(key, (3,), minval=2.0, maxval=5.0))


FUNCTIONS = {
    "Mean": lambda x: x.mean(-1),
    "Min": lambda x: x.min(-1),
    "Max": lambda x: x.max(-1),
    "Sum": np.sum,
    "ArgMax": lambda x: x.argmax(-1),
    "Softmax": lambda x: special.softmax(x, -1),
    "LogSoftmax": lambda x: special.log_softmax(x, -1),
    "LogSumExp": lambda x: special.logsumexp(x, -1, keepdims=True),
}


@clause("TL-7")
@pytest.mark.parametrize("name", list(FUNCTIONS))
def test_reductions(tl, normal, name):
    x, layer = normal(3, 4), getattr(tl, name)()
    assert str(layer) == name
    assert_close(layer(x), FUNCTIONS[name](x))
    if name != "Sum":
        assert_close(getattr(tl, name)(axis=0)(x), FUNCTIONS[name](x.T).T)


@clause("TL-7")
def test_conversions(tl, jax, jnp):
    assert_identical(tl.ToFloat()(np.int32([1, 2])), np.float32([1, 2]))
    assert_identical(tl.ThresholdToBinary()(np.float32([0.5, 0.6])), np.int32([0, 1]))
    assert_identical(tl.one_hot(np.int32([1, 2]), 2), np.float32([[0, 1], [0, 0]]))
    assert_close(tl.log_softmax(np.float32([5, 5])), np.log([0.5, 0.5]))
    assert jax.grad(lambda x: x * tl.StopGradient()(x))(jnp.array(3.0)) == 3


@clause("TL-7")
def test_flatten(tl, normal):
    x = normal(2, 3, 4, 5)
    assert str(tl.Flatten()) == "Flatten_keep1"
    assert_identical(tl.Flatten(2)(x), x.reshape(2, 3, 20))
    with pytest.raises(tl.LayerError):
        tl.Flatten(4)(x)


ACTIVATIONS = {
    "Negate": ((), np.negative),
    "Relu": ((), lambda x: x.clip(0)),
    "ParametricRelu": ((3.0,), lambda x: 3 * x.clip(0)),
    "LeakyRelu": ((), lambda x: np.maximum(x, 0.01 * x)),
    "Elu": ((2.0,), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    "Selu": ((), lambda x: 1.05070099 * np.where(x > 0, x, 1.67326324 * np.expm1(x))),
    "Gelu": ((), lambda x: x * special.ndtr(x)),
    "FastGelu": ((), lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    "Sigmoid": ((), special.expit),
    "Tanh": ((), np.tanh),
    "HardSigmoid": ((), lambda x: (x + 1).clip(0, 1)),
    "HardTanh": ((), lambda x: x.clip(-1, 1)),
    "Softplus": ((), lambda x: np.log1p(np.exp(x))),
    "Exp": ((), np.exp),
    "Log": ((), lambda x: special.xlogy(1, x)),
    "Swish": ((), lambda x: x * special.expit(x)),
}


@clause("TL-8")
@pytest.mark.parametrize("name", list(ACTIVATIONS))
def test_activations(tl, ready, name):
    arguments, formula = ACTIVATIONS[name]
    x = np.linspace(0.5 if name == "Log" else -3, 3, 13, dtype=np.float32)
    layer = ready(getattr(tl, name)(*arguments), x)
    assert str(layer) == f"Serial[\n  {name}\n]"
    assert outline(layer.weights) == outline(layer.state) == "((), (), ())"
    assert_close(layer(x), formula(x))


@clause("TL-8")
@pytest.mark.parametrize(
    ("name", "corner", "slope"),
    [("Relu", 0, 0), ("LeakyRelu", 0, 1), ("HardSigmoid", -1, 0.5), ("HardTanh", 1, 0.5)],
)
def test_corners(tl, jax, jnp, name, corner, slope):
    assert jax.grad(lambda x: getattr(tl, name)()(x))(jnp.array(float(corner))) == slope


@clause("TL-8")
def test_glu(tl, normal):
    x = normal(3, 4)
    assert_close(tl.Glu()(x), x[:, :2] * special.expit(x[:, 2:]))


@clause("TL-8")
@pytest.mark.parametrize(("name", "slope"), [("Elu", 1), ("Selu", 1.05070099)])
def test_the_slope_where_exp_overflows(tl, jax, jnp, name, slope):
    assert_close(jax.grad(lambda x: getattr(tl, name)()(x))(jnp.array(100.0)), slope)


@clause("TL-9")
def test_batch_norm(tl, ready, normal):
    x, offset, scale = normal(6, 3, 5), normal(3), normal(3)
    layer = ready(tl.BatchNorm(axis=(0, 2), epsilon=0.1, momentum=0.75), x)
    assert outline(layer.state) == "(float32[1, 3, 1], float32[1, 3, 1], int32[])"
    assert_close(arrays(layer.weights), [np.zeros(3), np.ones(3)])

    def normalized(mean, variance):
        return (x - mean) / np.sqrt(variance + 0.1) * scale[:, None] + offset[:, None]

    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    assert_close(layer(x, weights=(offset, scale)), normalized(mean, variance))
    running = [0.25 * mean, 0.75 + 0.25 * variance]
    assert_close(arrays(layer.state[:2]), running)

    evaluator = tl.BatchNorm(axis=(0, 2), epsilon=0.1, mode="eval")
    assert_close(evaluator(x, weights=(offset, scale), state=layer.state), normalized(*running))
    assert evaluator.state[2] == layer.state[2] == 1


@clause("TL-9")
@pytest.mark.parametrize(
    "options", [{"axis": 1}, {"axis": (-1,)}, {"center": False}, {"scale": False}], ids=str
)
def test_batch_norm_options(tl, ready, options):
    x = np.float32([[1, 3]])
    layer = ready(tl.BatchNorm(**{"axis": (1,), "epsilon": 0} | options), x)
    shapes = [(1,) if options.get(name, True) else (0,) for name in ("center", "scale")]
    assert [np.shape(w) for w in layer.weights] == shapes
    assert_close(layer(x), [[-1, 1]])


@clause("TL-9")
def test_batch_norm_beside_a_large_mean(tl, ready):
    x = np.float32([[9999, 10001]])
    assert_close(ready(tl.BatchNorm(axis=(1,), epsilon=0), x)(x), [[-1, 1]])


@clause("TL-9")
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_batch_norm_keeps_16_bits(tl, ready, normal, mode):
    x = normal(2, 3, 4).astype(np.float16)
    assert ready(tl.BatchNorm((0, 1), mode=mode), x)(x).dtype == np.float16


@clause("TL-16")
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_attention_keeps_16_bits(tl, normal, dtype):
    x = normal(2, 3, 4).astype(dtype)
    assert tl.PureAttention()((x, x, x, MASK))[0].dtype == dtype


@clause("TL-10")
def test_layer_norm(tl, ready, normal):
    x, scale, offset = normal(2, 8) / 100, normal(8), normal(8)
    layer = ready(tl.LayerNorm(), x)
    assert_close(arrays(layer.weights), [np.ones(8), np.zeros(8)])

    def scaled(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale

    assert_close(layer(x, weights=(scale, offset)), scaled(x - x.mean(-1, keepdims=True)) + offset)
    assert_close(tl.LayerNorm(center=False)(x, weights=(scale, offset)), scaled(x))


def correlated(x, w):
    """A convolution without padding, of `[N, *spatial, I]` by `[*window, I, O]`."""
    outputs = [signal.correlate(x, kernel[None], "valid") for kernel in np.moveaxis(w, -1, 0)]
    return np.concatenate(outputs, -1)


@clause("TL-11")
def test_conv(tl, jax, key, ready, normal):
    x, b = normal(4, 5, 6, 2), normal(4)
    layer = ready(tl.Conv(4, (2, 3)), x)
    w = np.asarray(layer.weights[0])
    assert_drawn(w, jax.random.normal(jax.random.split(key)[0], (2, 3, 2, 4)) / math.sqrt(3))
    expected = correlated(x, w) + b
    assert_close(layer(x, weights=(w, b)), expected)
    assert_close(layer(x.reshape(2, 2, 5, 6, 2), weights=(w, b)), expected.reshape(2, 2, 4, 4, 4))

    x = x.transpose(0, 3, 1, 2)
    layer = ready(tl.Conv(4, (2, 3), (2, 1), dimension_numbers=("NCHW", "OIHW", "NCHW")), x)
    assert outline(layer.weights) == "(float32[4, 2, 2, 3], float32[4, 1, 1])"
    y = layer(x, weights=(w.transpose(3, 2, 0, 1), b.reshape(4, 1, 1)))
    assert_close(y, expected[:, ::2].transpose(0, 3, 1, 2))


@clause("TL-11")
def test_a_kernel_of_the_wrong_rank(tl):
    with pytest.raises(ValueError, match="kernel_size"):
        tl.Conv(4, (3,))


@clause("TL-11")
def test_causal_conv(tl, ready, normal):
    x = normal(2, 5, 3)
    layer = ready(tl.CausalConv(4, use_bias=False), x)
    padded = np.pad(x, [(0, 0), (2, 0), (0, 0)])
    assert_close(layer(x), correlated(padded, np.asarray(layer.weights)))


@clause("TL-12")
@pytest.mark.parametrize(
    ("name", "valid", "same"),
    [("Max", [-1, -2], [-1, -4]), ("Sum", [-3, -6], [-3, -4]), ("Avg", [-1.5, -3], [-1.5, -4])],
)
def test_pooling(tl, name, valid, same):
    pool, x = getattr(tl, f"{name}Pool"), np.float32([-1, -2, -4]).reshape(1, 3, 1)
    assert str(pool()) == f"{name}Pool(2,2)"
    assert pool((2,))(x).ravel().tolist() == valid
    assert pool((2,), (2,), "SAME")(x).ravel().tolist() == same
    with pytest.raises(tl.LayerError):
        pool()(x)


@clause("TL-12")
def test_a_window_must_fit(tl, normal):
    with pytest.raises(tl.LayerError, match="smaller window"):
        tl.MaxPool((4,))(normal(1, 3, 1))


@clause("TL-12")
def test_padding_is_no_list_of_widths(tl, normal):
    with pytest.raises(tl.LayerError, match="SAME"):
        tl.SumPool((2,), padding=[(0, 0), (1, 1), (0, 0)])(normal(1, 3, 1))


def lstm_step(x, carry, w, b):
    c, h = np.split(carry, 2, -1)
    i, j, f, o = np.split(np.hstack([x, h]) @ w + b, 4, -1)
    c = special.expit(f) * c + special.expit(i) * np.tanh(j)
    h = special.expit(o) * np.tanh(c)
    return h, np.hstack([c, h])


def gru_step(x, h, w1, b1, w2, b2):
    u, r = np.split(special.expit(np.hstack([x, h]) @ w1 + b1), 2, -1)
    h = u * h + (1 - u) * np.tanh(np.hstack([x, r * h]) @ w2 + b2)
    return h, h


def unrolled(step, x, carry, weights):
    outputs = []
    for inputs in x.swapaxes(0, 1):
        y, carry = step(inputs, carry, *arrays(weights))
        outputs.append(y)
    return np.stack(outputs, 1), carry


@clause("TL-13")
def test_lstm_cell(tl, ready, normal):
    inputs = normal(2, 5), normal(2, 6)
    cell = ready(tl.LSTMCell(3, forget_bias=2.0), inputs)
    assert_within(cell.weights[1], np.full(12, 2.0), 1e-5)
    assert_close(np.hstack(cell(inputs)), np.hstack(lstm_step(*inputs, *arrays(cell.weights))))
    with pytest.raises(tl.LayerError):
        ready(tl.LSTMCell(6), inputs)


@clause("TL-14")
def test_gru_cell(tl, jax, key, ready, normal):
    inputs, keys = (normal(2, 5), normal(2, 3)), jax.random.split(key, 4)
    w1, b1, w2, b2 = ready(tl.GRUCell(3, forget_bias=2.0), inputs).weights
    assert_uniform(jax, w1, keys[0], (8, 6), variance=1e-4 / 3)
    assert_drawn(b1, 2 + 1e-6 * jax.random.normal(keys[1], (6,)))
    assert_uniform(jax, w2, keys[2], (8, 3), variance=1e-4 / 3)
    assert_drawn(b2, 1e-6 * jax.random.normal(keys[3], (3,)))
    weights = normal(8, 6), normal(6), normal(8, 3), normal(3)
    assert_close(arrays(tl.GRUCell(3)(inputs, weights=weights)), gru_step(*inputs, *weights))


@clause("TL-15")
@pytest.mark.parametrize(("name", "step", "width"), [("LSTM", lstm_step, 6), ("GRU", gru_step, 3)])
def test_sequences(tl, ready, normal, name, step, width):
    x, make = normal(2, 4, 3), getattr(tl, name)
    layer, predictor = ready(make(3), x), ready(make(3, mode="predict"), x)
    expected, _ = unrolled(step, x, np.zeros((2, width)), layer.weights)
    assert str(layer) == f"{name}_3"
    assert_close(layer(x), expected)
    assert_close(np.hstack([predictor(x[:, :2]), predictor(x[:, 2:])]), expected)
    with pytest.raises(tl.LayerError):
        ready(make(4), x)


@clause("TL-15")
def test_an_lstm_takes_and_returns_its_carry(tl, ready, normal):
    inputs = normal(2, 4, 5), normal(2, 6)
    layer = ready(tl.LSTM(3, return_state=True, initial_state=True), inputs)
    for actual, expected in zip(layer(inputs), unrolled(lstm_step, *inputs, layer.weights)):
        assert_close(actual, expected)


MASK = np.array([[1, 0, 1], [1, 1, 0]], np.int32).reshape(2, 1, 1, 3)


def attention_weights(q, k, mask):
    """For two heads."""
    heads = [
        a @ b.mT / math.sqrt(a.shape[-1]) for a, b in zip(*(np.split(x, 2, -1) for x in (q, k)))
    ]
    return special.softmax(np.where(mask, np.stack(heads, 1), -np.inf), -1)


def averaged(weights, v):
    return np.concatenate([weights[:, i] @ half for i, half in enumerate(np.split(v, 2, -1))], -1)


def projected_attention(q, k, v, mask, weights):
    wq, bq, wk, bk, wv, bv, w, b = arrays(weights)
    return averaged(attention_weights(q @ wq + bq, k @ wk + bk, mask), v @ wv + bv) @ w + b


@clause("TL-16")
def test_pure_attention(tl, jax, key, normal):
    q, k, v, _ = inputs = normal(2, 5, 4), normal(2, 3, 4), normal(2, 3, 4), MASK
    weights = attention_weights(q, k, MASK)
    y, mask = tl.PureAttention(2, dropout=0.5, mode="eval")(inputs)
    assert_close(y, averaged(weights, v))
    assert_identical(mask, MASK)
    kept = np.asarray(jax.random.bernoulli(key, 0.5, weights.shape))
    assert_close(tl.PureAttention(2, 0.5)(inputs, rng=key)[0], averaged(2 * kept * weights, v))
    viewer = tl.PureAttention(2, mode="viz")
    viewer(inputs)
    assert_close(viewer.state, weights)
    with pytest.raises(tl.LayerError):
        tl.PureAttention(3)(inputs)


@clause("TL-16")
def test_a_query_that_sees_nothing(tl, normal):
    q, v = normal(2, 1, 4), normal(2, 3, 4)
    assert_close(tl.PureAttention()((q, v, v, 0 * MASK))[0], v.mean(1, keepdims=True))


@clause("TL-17")
def test_attention(tl, ready, normal):
    x = normal(2, 3, 4)
    layer = ready(tl.Attention(4, 2), (x, MASK))
    assert_close(layer((x, MASK))[0], projected_attention(x, x, x, MASK, layer.weights))


@clause("TL-17")
@pytest.mark.parametrize("cached", [False, True])
def test_attention_to_another_sequence(tl, ready, normal, cached):
    q, first, second = normal(2, 5, 6), normal(2, 2, 3, 7), normal(2, 2, 3, 7)
    layer = tl.AttentionQKV(4, 2, mode="predict", cache_KV_in_predict=cached)
    ready(layer, (q, *first, MASK))((q, *first, MASK))
    expected = projected_attention(q, *(first if cached else second), MASK, layer.weights)
    assert_close(layer((q, *second, MASK))[0], expected)


@clause("TL-18")
def test_causal_attention(tl, ready, normal):
    x = normal(2, 5, 4)
    layer = ready(tl.CausalAttention(4, 2), x)
    expected = projected_attention(x, x, x, np.tri(5), layer.weights)
    assert_close(layer(x), expected)
    predictor = ready(tl.CausalAttention(4, 2, max_inference_length=5, mode="predict"), x)
    assert_close(np.hstack([predictor(piece) for piece in np.split(x, [3, 4], 1)]), expected)
    keys, values, count = arrays(predictor.state)
    assert (keys.shape, values.shape, count) == ((4, 5, 2), (4, 5, 2), 5)
    with pytest.raises(ValueError):
        tl.CausalAttention(4, 3)


@clause("TL-17", "TL-18")
def test_variants_that_are_missing(tl):
    with pytest.raises(NotImplementedError):
        tl.AttentionQKV(4, q_sparsity="noop")
    with pytest.raises(NotImplementedError):
        tl.CausalAttention(4, use_dconv=True)


@clause("TL-18", "TL-20")
@pytest.mark.parametrize("limit", ["max_inference_length", "max_len"])
def test_decoding_past_the_end(tl, jax, key, ready, normal, limit):
    x, options = normal(1, 2, 4), {limit: 3, "mode": "predict"}
    layer = (
        tl.PositionalEncoding(**options) if limit == "max_len" else tl.CausalAttention(4, **options)
    )
    ready(layer, x)(x)
    with pytest.raises(tl.LayerError, match=limit):
        layer(x)
    with pytest.raises(IndexError):
        np.asarray(jax.jit(layer.pure_fn)(x, layer.weights, layer.state, key)[0])


@clause("TL-19")
def test_shifts_and_masks(tl, normal):
    tokens = np.int32([[4, 0, 5]])
    assert_identical(tl.ShiftRight(2)(tokens), np.int32([[0, 0, 4]]))
    assert_identical(tl.ShiftRight(mode="predict")(tokens), tokens)
    assert_identical(tl.PaddingMask(5)(tokens), np.array([[[[True, True, False]]]]))
    mask = tl.EncoderDecoderMask()((normal(1, 2, 4), tl.PaddingMask()(tokens)))
    assert_identical(mask, np.float32([[[[1, 0, 1], [1, 0, 1]]]]))
    with pytest.raises(tl.LayerError):
        tl.PaddingMask()(tokens[0])


def waves(length):
    """The table of positions that is four wide."""
    t = np.arange(length)
    return np.stack([np.sin(t), np.cos(t), np.sin(t / 100), np.cos(t / 100)], -1)


@clause("TL-20")
def test_positional_encoding(tl, jax, key, ready, normal):
    x = normal(2, 3, 4)
    layer = ready(tl.PositionalEncoding(6, dropout=0.5, mode="predict"), x)
    assert_close(layer.weights, waves(6))
    assert_close(np.hstack([layer(x), layer(x)]), np.hstack([x, x]) + waves(6))
    assert layer.state == 6

    layer = ready(tl.PositionalEncoding(6), x)
    gradient = jax.grad(lambda w: layer.pure_fn(x, w, (), key)[0].sum())(layer.weights)
    assert gradient[:, 0].tolist() == [2, 2, 2, 0, 0, 0]
    assert_close(layer(x, weights=layer.weights[None]), x + waves(3))

    x = normal(2, 3, 8)
    layer = ready(tl.PositionalEncoding(6, d_feature=4), x)
    assert_uniform(jax, layer.weights[1], key, (4, 8), variance=1 / 6)
    assert_close(layer(x), x + waves(3) @ np.asarray(layer.weights[1]))


@clause("TL-20")
def test_positions_in_training(tl, jax, key, ready, normal):
    x, kept = normal(2, 3, 4), np.asarray(jax.random.bernoulli(key, 0.5, (4,)))
    assert_close(ready(tl.PositionalEncoding(6, dropout=0.5), x)(x), x + 2 * kept * waves(3))
    start = int(jax.random.randint(jax.random.split(key)[0], (), 0, 90))
    layer = ready(tl.PositionalEncoding(99, start_from_zero_prob=0.0, max_offset_to_add=90), x)
    assert_close(layer(x), x + waves(start + 3)[start:])


@clause("TL-20")
@pytest.mark.parametrize("width", [2, 3])
def test_a_table_with_a_projection_moves_on(tl, ready, normal, width):
    x = normal(1, 2, 4)
    whole = ready(tl.PositionalEncoding(6, d_feature=width), x)
    pieces = ready(tl.PositionalEncoding(6, d_feature=width, mode="predict"), x)
    assert_close(np.hstack([pieces(x), pieces(x)]), np.asarray(whole(np.hstack([x, x]))))


LOGITS = np.log(np.float32([[1, 1, 2], [6, 1, 1], [1, 2, 1]]))
LABELS, WEIGHTS = np.int32([2, 1, 1]), np.float32([1, 3, 0])
LOSSES = np.log([2, 8, 2])


@clause("TL-21")
def test_accuracies(tl):
    assert_close(tl.CategoryAccuracy()((LOGITS, LABELS)), 2 / 3)
    assert tl.WeightedCategoryAccuracy()((LOGITS, LABELS, WEIGHTS)) == 0.25
    assert tl.Accuracy()((LOGITS, LABELS, WEIGHTS)) == 0.25
    binary = tl.Accuracy(classifier=tl.ThresholdToBinary())
    assert binary((np.float32([0.9, 0.1, 0.9]), np.int32([0, 0, 1]), WEIGHTS)) == 0.75
    assert str(binary) == "Accuracy_in3"


@clause("TL-21", "TL-22")
@pytest.mark.parametrize("name", ["CategoryAccuracy", "CategoryCrossEntropy"])
def test_a_column_of_labels(tl, name):
    with pytest.raises(tl.LayerError):
        getattr(tl, name)()((LOGITS, LABELS[:, None]))


@clause("TL-21", "TL-22")
@pytest.mark.parametrize(
    "name", ["WeightedCategoryCrossEntropy", "MaskedSequenceAccuracy", "SequenceAccuracy"]
)
def test_a_column_of_weights(tl, name):
    with pytest.raises(tl.LayerError):
        getattr(tl, name)()((LOGITS, LABELS, WEIGHTS[:, None]))


@clause("TL-22")
def test_cross_entropies(tl):
    logs, weighted = special.log_softmax(LOGITS, -1), (LOGITS, LABELS, WEIGHTS)
    assert_close(tl.CategoryCrossEntropy()((LOGITS, LABELS)), LOSSES.mean())
    assert_close(tl.CategoryCrossEntropy()((LOGITS, np.int32([2, -1, 3]))), LOSSES[0] / 3)
    smoothed = 0.75 * LOSSES.mean() - 0.25 * logs.mean()
    assert_close(tl.CategoryCrossEntropy(0.25)((LOGITS, LABELS)), smoothed)
    assert_close(tl.WeightedCategoryCrossEntropy()(weighted), LOSSES @ WEIGHTS / 4)
    assert_close(tl.WeightedCategoryCrossEntropy(cutoff=1.0)(weighted), (LOSSES[1] - 1) * 3 / 4)
    assert_close(tl.CrossEntropyLoss()((logs - 1, LABELS, WEIGHTS)), LOSSES @ WEIGHTS / 4 + 1)
    with pytest.raises(tl.LayerError):
        tl.CategoryCrossEntropy(1.5)((LOGITS, LABELS))


@clause("TL-23")
def test_binary_cross_entropy_and_squared_error(tl):
    loss = tl.BinaryCrossEntropy()((np.log(np.float32([3, 3])), np.int32([1, 0])))
    assert_close(loss, -np.log([3 / 4, 1 / 4]).mean())
    assert tl.L2Loss()((np.float32([4, 2, 9]), np.float32([2, 1, 0]), WEIGHTS)) == 7 / 4
    with pytest.raises(tl.LayerError):
        tl.L2Loss()((WEIGHTS, WEIGHTS, WEIGHTS[:1]))


@clause("TL-23")
def test_a_saturated_sigmoid(tl):
    assert tl.BinaryCrossEntropy()((np.float32([200, 200]), np.int32([1, 0]))) == 100


NARROW = pytest.mark.parametrize("dtype", [np.float16, bfloat16], ids=["float16", "bfloat16"])


def assert_rounded_once(actual, expected, dtype):
    """Half a step of the 16-bit format, and float32's own error."""
    assert actual.dtype == dtype
    slack = 64 * EPS * np.abs(expected).max()
    assert_within(np.asarray(actual, np.float64), expected, ulps(expected, dtype, 0.5) + slack)


@clause("TL-27")
@NARROW
@pytest.mark.parametrize("kept_in", ["float32", "16 bits"])
def test_running_averages_of_16_bit_floats(tl, jnp, ready, dtype, kept_in):
    x = jnp.asarray([[2], [4]], dtype)
    layer = ready(tl.BatchNorm((0,), momentum=0.999), x)
    mean, variance, count = layer.state
    layer.state = (mean + 2).astype(np.float32 if kept_in == "float32" else dtype), variance, count
    for _ in range(20):
        layer(x)
    assert layer.state[0].dtype == np.float32
    assert_close(layer.state[0], [[3 - 0.999**20]])


@clause("TL-27")
@NARROW
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_batch_norm_rounds_once(tl, ready, normal, dtype, mode):
    x, offset, scale = normal(64, 8).astype(dtype), normal(8), normal(8)
    y = ready(tl.BatchNorm((0,), mode=mode), x)(x, weights=(offset, scale))
    x = x.astype(np.float64)
    mean, variance = (x.mean(0), x.var(0)) if mode == "train" else (0, 1)
    assert_rounded_once(y, (x - mean) / np.sqrt(variance + 1e-5) * scale + offset, dtype)


@clause("TL-27")
@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 2.0**12), (bfloat16, 2.0**100)])
@pytest.mark.parametrize("center", [True, False])
def test_layer_norm_where_squares_overflow(tl, ready, normal, dtype, size, center):
    x = (normal(4, 16) * size).astype(dtype)
    y = ready(tl.LayerNorm(center), x)(x)
    x = x.astype(np.float64)
    x -= x.mean(-1, keepdims=True) * center
    assert_rounded_once(y, x / np.sqrt((x * x).mean(-1, keepdims=True)), dtype)


@clause("TL-27")
@NARROW
def test_metrics_of_many_16_bit_floats(tl, rng, normal, dtype):
    logits, labels = (4 * normal(70_000, 2)).astype(dtype), rng.integers(0, 2, 70_000, np.int32)
    weights, targets, wide = np.ones(70_000, dtype), labels.astype(dtype), logits.astype(np.float64)
    loss = -special.log_softmax(wide, -1)[np.arange(70_000), labels].mean()
    assert_close(tl.CategoryCrossEntropy()((logits, labels)), loss)
    assert_close(tl.WeightedCategoryCrossEntropy()((logits, labels, weights)), loss)
    accuracy = (wide.argmax(-1) == labels).mean()
    assert_close(tl.WeightedCategoryAccuracy()((logits, labels, weights)), accuracy)
    binary = -special.log_expit(wide[:, 0] * (2 * labels - 1)).mean()
    assert_rounded_once(tl.BinaryCrossEntropy()((logits[:, 0], targets)), binary, dtype)
    squared = ((wide[:, 0] - labels) ** 2).mean()
    assert_rounded_once(tl.L2Loss()((logits[:, 0], targets, weights)), squared, dtype)


@clause("TL-27")
@NARROW
def test_elementwise_formulas_round_once(tl, jax, ready, key, normal, dtype):
    x = normal(2, 16, 8).astype(dtype)
    wide = x.astype(np.float64)
    selu = 1.0507009873554805 * np.where(wide > 0, wide, 1.6732632423543772 * np.expm1(wide))
    assert_rounded_once(tl.Selu()(x), selu, dtype)
    kept = np.asarray(jax.random.bernoulli(key, 0.7, (2, 1, 8)))
    assert_rounded_once(tl.Dropout(0.3, [1])(x, rng=key), wide * kept / 0.7, dtype)
    table = normal(16, 8).astype(dtype)
    kept = np.asarray(jax.random.bernoulli(key, 0.7, (1, 1, 8)))
    y = ready(tl.PositionalEncoding(16, dropout=0.3), x)(x, weights=table, rng=key)
    assert_rounded_once(y, wide + table.astype(np.float64) * kept / 0.7, dtype)


@clause("TL-6", "TL-27")
@NARROW
def test_a_16_bit_draw_stays_below_its_bound(tl, key, dtype):
    draws = np.asarray(tl.RandomUniform(100, 101, (1000,), dtype)((), rng=key))
    assert (draws.dtype, draws.min()) == (dtype, 100)
    assert draws.max() < 101


@clause("TL-22", "TL-23")
def test_what_has_no_share_costs_nothing(tl):
    logits, labels = np.float32([[0, 0, -np.inf], [0, 0, -np.inf]]), np.int32([0, 2])
    assert_close(tl.CategoryCrossEntropy()((logits[:1], labels[:1])), math.log(2))
    weighted = tl.WeightedCategoryCrossEntropy()((logits, labels, np.float32([1, 0])))
    assert_close(weighted, math.log(2))
    assert tl.BinaryCrossEntropy()((np.float32([np.inf, -np.inf]), np.float32([1, 0]))) == 0


@clause("TL-22", "TL-21", "TL-23")
def test_a_batch_of_padding_costs_nothing(tl):
    logits, labels, none = np.float32([[1, 0], [0, 1]]), np.int32([0, 0]), np.float32([0, 0])
    for metric in (tl.WeightedCategoryCrossEntropy, tl.CrossEntropyLoss, tl.Accuracy):
        assert metric()((logits, labels, none)) == 0
    assert tl.L2Loss()((logits[0], logits[1], none)) == 0


@clause("TL-23")
def test_a_squared_error_of_bytes_does_not_wrap(tl):
    assert tl.L2Loss()((np.uint8([0]), np.uint8([200]), np.uint8([1]))) == 40_000
