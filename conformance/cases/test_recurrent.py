"""Recurrent cores, against their formulas in float64."""

import numpy as np
import pytest
from scipy.special import expit as sigmoid

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within

# Inputs, states and weights lie in [-1, 1], and a gate sums at most 10 terms. So it is off by at
# most 10 roundings of 10, and an output depends on four gates with slopes of at most 1.
STEP = 4 * 10 * 10 * 2.0**-24
CORES = ["VanillaRNN", "LSTM", "GRU"]
UNROLLS = ["static_unroll", "dynamic_unroll"]


@pytest.fixture
def key(jax):
    return jax.random.PRNGKey(42)


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.uniform(-1, 1, shape).astype(np.float32)


@pytest.fixture
def run(hk, key, draw):
    """Apply a function with random params, biases too. Gives its result, and them in float64."""

    def run(f, *args):
        model = hk.transform(f)
        params = {
            path: {name: draw(*x.shape) for name, x in bundle.items()}
            for path, bundle in model.init(key, *args).items()
        }
        flat = {f"{p}/{name}": np.float64(x) for p in params for name, x in params[p].items()}
        return model.apply(params, None, *args), flat

    return run


@pytest.fixture
def assert_same(jax):
    def assert_same(actual, expected, bound=0):
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        jax.tree.map(lambda a, e: assert_within(a, e, bound), actual, expected)

    return assert_same


@pytest.fixture
def summing(hk, jnp):
    """A core whose output and state are the sum so far, starting from 100."""

    class Summing(hk.RNNCore):
        def __call__(self, inputs, state):
            total = state + inputs.sum(axis=-1, keepdims=True)
            return total, total

        def initial_state(self, batch_size):
            return jnp.full([1] if batch_size is None else [batch_size, 1], 100.0)

    return Summing


def shapes(params):
    return [(name, x.shape) for name, x in params.items()]


def lstm_formula(hk, gates, cell):
    i, g, f, o = np.split(gates, 4, axis=-1)
    cell = sigmoid(f + 1) * cell + sigmoid(i) * np.tanh(g)
    hidden = sigmoid(o) * np.tanh(cell)
    return hidden, hk.LSTMState(hidden=hidden, cell=cell)


# Cores


@clause("RNN-1")
@pytest.mark.parametrize("only", ["__call__", "initial_state"])
def test_a_core_needs_both_methods(hk, only):
    half = type("Half", (hk.RNNCore,), {only: lambda self, *args: None})
    assert issubclass(half, hk.Module)
    with hk.new_context(), pytest.raises(TypeError, match="abstract"):
        half()


@clause("RNN-1")
def test_identity_core(hk):
    with hk.new_context():
        core = hk.IdentityCore()
        assert core("inputs", "state") == ("inputs", "state")
        assert core.initial_state(3) == core.initial_state(None) == ()


@clause("RNN-2")
@pytest.mark.parametrize("name", CORES)
@pytest.mark.parametrize(("batch_size", "shape"), [(2, (2, 4)), (0, (0, 4)), (None, (4,))], ids=str)
def test_initial_state_is_zeros(hk, name, batch_size, shape):
    with hk.new_context():
        state = getattr(hk, name)(4).initial_state(batch_size)
    for part in (state.hidden, state.cell) if name == "LSTM" else (state,):
        assert_identical(part, np.zeros(shape, np.float32))


@clause("RNN-2")
@pytest.mark.parametrize("name", CORES)
def test_a_step_without_a_batch_axis(hk, jax, run, draw, assert_same, name):
    def f(x):
        core = getattr(hk, name)(4)
        return core(x[1], core.initial_state(None)), core(x, core.initial_state(2))

    (alone, batched), _ = run(f, draw(2, 3))
    assert_same(alone, jax.tree.map(lambda rows: rows[1], batched), STEP)


@clause("RNN-3")
@pytest.mark.parametrize("double_bias", [True, False])
def test_vanilla_rnn(hk, run, draw, assert_same, double_bias):
    x, h = draw(2, 3), draw(2, 4)
    result, p = run(lambda: hk.VanillaRNN(4, double_bias, name="v")(x, h))
    assert ("v/linear_1/b" in p) == double_bias
    total = x @ p["v/linear/w"] + p["v/linear/b"] + h @ p["v/linear_1/w"] + p.get("v/linear_1/b", 0)
    assert_same(result, (np.maximum(total, 0),) * 2, STEP)


@clause("RNN-4")
def test_lstm(hk, run, draw, assert_same):
    x, h, c = draw(2, 3), draw(2, 4), draw(2, 4)
    result, p = run(lambda: hk.LSTM(4)(x, hk.LSTMState(h, c)))
    assert shapes(p) == [("lstm/linear/w", (7, 16)), ("lstm/linear/b", (16,))]
    gates = np.hstack([x, h]) @ p["lstm/linear/w"] + p["lstm/linear/b"]
    assert_same(result, lstm_formula(hk, gates, c), STEP)


@clause("RNN-5")
def test_gru(hk, run, draw, assert_same):
    x, h = draw(2, 3), draw(2, 4)
    result, p = run(lambda: hk.GRU(4)(x, h))
    assert shapes(p) == [("gru/w_i", (3, 12)), ("gru/w_h", (4, 12)), ("gru/b", (12,))]
    x_z, x_r, x_a = np.split(x @ p["gru/w_i"] + p["gru/b"], 3, axis=1)
    w_z, w_r, w_a = np.split(p["gru/w_h"], 3, axis=1)
    z, r = sigmoid(x_z + h @ w_z), sigmoid(x_r + h @ w_r)
    assert_same(result, ((1 - z) * h + z * np.tanh(x_a + (r * h) @ w_a),) * 2, STEP)


@clause("RNN-5")
def test_gru_initializers(hk, key, draw, assert_same):
    def init(*initializers):
        return hk.transform(lambda: hk.GRU(1, *initializers)(draw(2), draw(1))).init(key)["gru"]

    scaled, constant = hk.initializers.VarianceScaling(), hk.initializers.Constant
    assert_same(init(), init(scaled, scaled, constant(0)))
    expected = {"w_i": np.full((2, 3), 1), "w_h": np.full((1, 3), 2), "b": np.full(3, 3)}
    assert_same(init(constant(1), constant(2), constant(3)), expected)


@clause("RNN-6")
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("shape", [(), (5, 2, 3)], ids=str)
def test_a_step_of_the_wrong_rank(hk, jnp, key, name, shape):
    with hk.new_context(rng=key):
        core = getattr(hk, name)(4)
        with pytest.raises(ValueError):
            core(jnp.ones(shape), core.initial_state(2))


@clause("RNN-7")
@pytest.mark.parametrize("state_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("name", "seeing_state"),
    [("VanillaRNN", "core/linear_1"), ("LSTM", "core/linear"), ("GRU", None)],
)
def test_dtypes(hk, jax, jnp, key, name, seeing_state, state_dtype):
    with hk.new_context(rng=key) as context:
        core = getattr(hk, name)(4, name="core")
        state = jax.tree.map(lambda s: s.astype(getattr(jnp, state_dtype)), core.initial_state(2))
        result = core(jnp.ones([2, 3], jnp.bfloat16), state)
    assert {x.dtype.name for x in jax.tree.leaves(result)} == {state_dtype}
    for path, bundle in context.collect_params().items():
        expected = state_dtype if path == seeing_state else "bfloat16"
        assert {x.dtype.name for x in bundle.values()} == {expected}


@clause("RNN-8")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutional_lstm(hk, run, draw, assert_same, rank):
    space, kernel = (5, 2, 3)[:rank], (3, 1, 1)[:rank]
    x, h, c = draw(2, *space, 2), draw(2, *space, 1), draw(2, *space, 1)

    def f():
        core = getattr(hk, f"Conv{rank}DLSTM")(space, 1, kernel, name="c")
        return core(x, hk.LSTMState(h, c)), core.initial_state(2), core.initial_state(None)

    def convolve(x, name):
        padded = np.pad(x, [(0, 0), (1, 1), *[(0, 0)] * rank])
        taps = p[f"c/{name}/w"].reshape(3, -1, 4)
        return sum(padded[:, i : i + 5] @ taps[i] for i in range(3)) + p[f"c/{name}/b"]

    (result, batched, alone), p = run(f)
    assert shapes(p)[0] == ("c/input_to_hidden/w", (*kernel, 2, 4))
    gates = convolve(x, "input_to_hidden") + convolve(h, "hidden_to_hidden")
    assert_same(result, lstm_formula(hk, gates, c), STEP)
    assert_same((batched, alone), (hk.LSTMState(0 * h, 0 * c), hk.LSTMState(0 * h[0], 0 * c[0])))


# Cores made of cores


@clause("RNN-9")
def test_deep_rnn(hk, jnp, summing, assert_same):
    with hk.new_context():
        core = hk.DeepRNN([summing(), jnp.negative, hk.IdentityCore(), summing(), jnp.square])
        assert_same(core.initial_state(None), (np.array([100]), (), np.array([100])))
        result = core(jnp.array([1.0, 2.0]), (jnp.array([10.0]), (), jnp.array([20.0])))
    assert_same(result, (np.array([49]), (np.array([13]), (), np.array([7]))))


@clause("RNN-10")
def test_skip_connections(hk, jnp, summing):
    with hk.new_context():
        core = hk.deep_rnn_with_skip_connections([summing(), summing(), summing()])
        y, state = core(jnp.array([1.0, 2.0]), core.initial_state(None))
    assert y.tolist() == [part.item() for part in state] == [103, 206, 309]


@clause("RNN-10")
def test_skip_connections_join_trees_and_refuse_functions(hk, jnp, assert_same):
    with hk.new_context():
        core = hk.deep_rnn_with_skip_connections([hk.IdentityCore(), hk.IdentityCore()])
        y, _ = core({"a": jnp.array([[1, 2]]), "b": None}, core.initial_state(1))
        assert_same(y, {"a": np.array([[1, 2] * 3]), "b": None})
        with pytest.raises(ValueError):
            hk.deep_rnn_with_skip_connections([hk.IdentityCore(), jnp.tanh])


@clause("RNN-11")
def test_reset_comes_before_the_step(hk, jax, jnp, summing):
    @hk.transform
    def step(state):
        inputs = jnp.ones([3, 2], jnp.float16), jnp.array([True, False, True])
        return hk.ResetCore(summing())(inputs, state)[0]

    state = jnp.array([[1], [2], [np.nan]], jnp.float16)
    assert_identical(step.apply({}, None, state), np.float16([[102], [4], [102]]))
    gradient = jax.grad(lambda state: step.apply({}, None, state).sum())(state)
    assert gradient.tolist() == [[0], [1], [0]]


@clause("RNN-12")
@pytest.mark.parametrize(
    ("shape", "signal", "expected"),
    [
        ((2, 1), np.array([True, False]), [[100, 1], [200, 2]]),
        ((2, 1), (np.array([True, False]), np.array([[False], [True]])), [[100, 1], [101, 101]]),
        ((2, 1), True, [[100, 100], [200, 200]]),
        ((1,), True, [[100], [200]]),
        ((1,), False, [[1], [2]]),
    ],
    ids=["rows", "tree", "scalar", "unbatched", "unbatched and kept"],
)
def test_reset_signals(hk, jnp, summing, shape, signal, expected):
    with hk.new_context():
        core = hk.ResetCore(hk.DeepRNN([summing(), summing()]))
        _, state = core((jnp.zeros(shape), signal), (jnp.ones(shape), jnp.ones(shape)))
    assert [part.shape for part in state] == [shape, shape]
    assert [part.ravel().tolist() for part in state] == expected


@clause("RNN-12")
@pytest.mark.parametrize("shape", [(1,), (3,), (2, 1, 1)], ids=str)
def test_a_reset_signal_that_does_not_fit(hk, jnp, summing, shape):
    with hk.new_context(), pytest.raises(ValueError, match="should_reset"):
        hk.ResetCore(summing())((jnp.ones([2, 1]), jnp.ones(shape, bool)), jnp.ones([2, 1]))


# Unrolling


def running_sum(x, total):
    return -(total + x), total + x


@clause("RNN-13")
@pytest.mark.parametrize("unroll", UNROLLS)
@pytest.mark.parametrize("time_major", [True, False])
def test_unrolling_trees_outside_a_context(hk, jnp, assert_same, unroll, time_major):
    def core(inputs, total):
        y, total = running_sum(inputs["x"], total)
        return [y, inputs["z"]], total

    x, z = np.arange(6, dtype=np.int32).reshape(2, 3), np.arange(24).reshape(2, 3, 4)
    axis = 0 if time_major else 1
    start = jnp.zeros(x.shape[1 - axis], jnp.int32)
    result = getattr(hk, unroll)(core, {"x": x, "z": z}, start, time_major)
    assert_same(result, ([-x.cumsum(axis), z], x.sum(axis)))


@clause("RNN-13")
@pytest.mark.parametrize("unroll", UNROLLS)
def test_unrolling_is_the_loop(hk, jax, jnp, key, draw, assert_same, unroll):
    def by_hand(core, xs, state):
        first, state = core(xs[0], state)
        second, state = core(xs[1], state)
        third, state = core(xs[2], state)
        return jnp.stack([first, second, third]), state

    def train(unroll, xs):
        @hk.transform
        def loss(xs):
            core = hk.DeepRNN([hk.LSTM(4), hk.GRU(2)])
            ys, (lstm_state, _) = unroll(core, xs, core.initial_state(2))
            return ys.mean() + lstm_state.cell.mean()

        params = loss.init(key, xs)
        return params, jax.value_and_grad(loss.apply, (0, 2))(params, None, xs)

    xs = draw(3, 2, 3)
    assert_same(train(getattr(hk, unroll), xs), train(by_hand, xs), STEP)


@clause("RNN-14")
@pytest.mark.parametrize("unroll", [1, 2])
def test_backward_with_all_states(hk, jnp, unroll):
    x, start = jnp.array([[1, 2, 3]]), jnp.array([10])
    ys, last = hk.dynamic_unroll(running_sum, x, start, False, reverse=True, unroll=unroll)
    assert (ys.tolist(), last.tolist()) == ([[-16, -15, -13]], [16])
    _, states = hk.dynamic_unroll(running_sum, x, start, False, True, return_all_states=True)
    assert states.tolist() == [[16, 15, 13]]


@clause("RNN-15")
def test_dynamic_unroll_does_not_call_the_core_for_each_step(hk, jnp):
    def calls(length):
        seen = []

        def core(x, total):
            seen.append(x)
            return running_sum(x, total)

        ys, total = hk.dynamic_unroll(core, jnp.ones([length, 2]), jnp.zeros(2))
        assert (ys.shape, total.tolist()) == ((length, 2), [length, length])
        return len(seen)

    assert calls(0) == calls(3) == calls(50)


@clause("RNN-15")
def test_a_state_that_changes_dtype(hk, jnp):
    with pytest.raises(TypeError):
        hk.dynamic_unroll(running_sum, jnp.ones([3, 2]), jnp.zeros(2, jnp.float16))
