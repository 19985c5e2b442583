"""Cases for spec/reversible.md. Values are small integers, so every step is exact."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause


@pytest.fixture
def key(jax):
    return jax.random.PRNGKey(7)


@pytest.fixture
def inputs(jnp):
    return jnp.array([1.0, -2.0, 0.0, 2.0]), jnp.array([2.0, 1.0, -1.0, -1.0])


@pytest.fixture
def flat(jax):
    return lambda values: [np.asarray(x).tolist() for x in jax.tree.leaves(values)]


@pytest.fixture
def Noisy(tl, jax, jnp):
    class Noisy(tl.Layer):
        """Its output depends on its weights, its state and its key."""

        def init_weights_and_state(self, input_signature):
            self.weights, self.state = jnp.float32(2), jnp.float32(0)

        def forward(self, x):
            self.state = self.state + 1
            kept = jax.random.bernoulli(self.rng, 0.75, x.shape)
            return jnp.where(kept, self.weights * jnp.abs(x + 0.5), 0) * self.state

    return Noisy


@pytest.fixture
def Shift(tl, jnp):
    class Shift(tl.ReversibleLayer):
        def init_weights_and_state(self, input_signature):
            self.weights = jnp.float32(2)

        def forward(self, x):
            return self.weights * x + 1

        def reverse(self, output, weights=(), state=(), new_state=(), rng=None):
            return (output - 1) / weights

    return Shift


@pytest.fixture
def trained(tl, jax, flat, key):
    def run(layer, inputs, jitted=False):
        """Return the loss, the new state and the gradients."""
        weights, state = layer.init(tl.signature(inputs), rng=key)

        def loss(inputs, weights):
            outputs, new_state = layer.pure_fn(inputs, weights, state, key)
            return sum((i + 1) * y.sum() for i, y in enumerate(jax.tree.leaves(outputs))), new_state

        loss = jax.jit(loss) if jitted else loss
        return flat(jax.value_and_grad(loss, (0, 1), has_aux=True)(inputs, weights))

    return run


@pytest.fixture
def twins(tl):
    class PlainHalf(tl.ReversibleHalfResidual):
        has_backward = False

    def make(first, second):
        """Return a reversible series, and a plain one with the same function and keys."""
        half, swap = tl.ReversibleHalfResidual, tl.ReversibleSwap

        return (
            tl.ReversibleSerial(half(first), swap(), half(second)),
            tl.Serial(PlainHalf(first), tl.Swap(), PlainHalf(second)),
        )

    return make


@clause("REV-1")
def test_half_residual(tl, flat, inputs):
    stack = (*inputs, inputs[1])
    layer = tl.ReversibleHalfResidual(tl.Multiply())
    layer.init(tl.signature(stack))
    outputs = layer(stack)
    assert (layer.n_in, layer.n_out) == (3, 3)
    assert flat(outputs) == [[5, -1, 1, 3], *flat(stack[1:])]


@clause("REV-1", "REV-3")
def test_reverse_gives_the_inputs_back(tl, Noisy, flat, inputs, key):
    half = tl.ReversibleHalfResidual
    for layer in (half(Noisy()), tl.ReversibleSerial(half(Noisy()), tl.ReversibleSwap(), half())):
        weights, state = layer.init(tl.signature(inputs))
        outputs, new_state = layer.pure_fn(inputs, weights, state, key)
        assert flat(outputs) != flat(inputs)
        assert flat(layer.reverse(outputs, weights, state, new_state, key)) == flat(inputs)


@clause("REV-2")
def test_selections(tl, flat, inputs):
    (a, b), layer = inputs, tl.ReversibleSelect([1, 0, 0])
    assert str(layer) == "ReversibleSelect[1,0,0]_in2_out3"
    assert flat(layer(inputs)) == flat((b, a, a))
    assert flat(layer.reverse_and_grad((b, a, a), (a, b, b))) == flat((a, b, 2 * b, a))
    assert flat(tl.ReversibleSwap()(inputs)) == flat((b, a))
    with pytest.raises(ValueError):
        tl.ReversibleSelect([0], n_in=2)


@clause("REV-3")
def test_a_series_is_undone(tl, jnp, flat, inputs, key):
    def square():
        return tl.ReversibleHalfResidual(tl.Fn("Square", lambda x: x * x))

    layer = tl.ReversibleSerial(square(), tl.ReversibleSwap(), square())
    weights, state = layer.init(tl.signature(inputs))
    (a, b), outputs, ones = inputs, layer(inputs), jnp.ones(4)
    c = a + b * b
    assert flat(outputs) == flat((b + c * c, c))
    found = layer.reverse_and_grad(outputs, (ones, 0 * ones), weights, state, state, key)
    assert flat(found) == flat((inputs, 2 * c, 1 + 4 * b * c))
    with pytest.raises(ValueError):
        tl.ReversibleSerial(tl.Swap())


@clause("REV-4")
@pytest.mark.parametrize("jitted", [False, True])
def test_gradients_are_the_plain_ones(Noisy, twins, trained, inputs, jitted):
    reversible, plain = twins(Noisy(), Noisy())
    assert trained(reversible, inputs, jitted) == trained(plain, inputs)


@clause("REV-4")
@pytest.mark.parametrize("jitted", [False, True])
def test_a_shared_layer_gets_both_gradients(Noisy, twins, trained, inputs, jitted):
    shared = Noisy()
    reversible, plain = twins(shared, shared)
    assert trained(reversible, inputs, jitted) == trained(plain, inputs)


@clause("REV-4")
def test_a_layer_may_be_shared_with_the_outside(tl, Noisy, twins, trained, inputs):
    shared = Noisy()
    reversible, plain = (tl.Serial(shared, series) for series in twins(Noisy(), shared))
    assert trained(reversible, inputs) == trained(plain, inputs)


@clause("REV-5")
@pytest.mark.parametrize("jitted", [False, True])
def test_a_reversible_layer_of_ones_own(tl, Shift, trained, inputs, jitted):
    x = inputs[0]  # its sum is 1
    assert trained(Shift(), x, jitted) == [6, [2] * 4, 1]
    assert trained(tl.ReversibleSerial(Shift(), Shift()), x, jitted) == [16, [4] * 4, 2, 6]


@clause("REV-6")
def test_gradients_are_taken_at_the_rebuilt_inputs(tl, trained, inputs):
    class Forgetful(tl.ReversibleSelect):
        def reverse(self, output, weights=(), state=(), new_state=(), rng=None):
            return output[0], 0 * output[1] + 10

    square = tl.ReversibleHalfResidual(tl.Fn("Square", lambda x: x * x))
    _, of_x, of_context = trained(tl.ReversibleSerial(square, Forgetful([0, 1])), inputs)
    assert (of_x, of_context) == ([1] * 4, [2 + 2 * 10] * 4)


@clause("REV-4")
@pytest.mark.parametrize("order", ["grad", "jit of grad", "grad of jit"])
def test_the_second_run_has_the_scopes_of_the_first(tl, hk, jax, jnp, key, order):
    weighted = tl.from_module(lambda x: x * hk.get_parameter("w", [], init=jnp.ones))
    layer, one = tl.ReversibleSerial(tl.ReversibleHalfResidual(weighted)), jnp.float32(1)
    weights, state = layer.init(tl.signature((one, one)), rng=key)

    def f(y):
        with hk.new_context(), hk.custom_getter(lambda get, value, _: get(10 * value)):
            return layer.pure_fn((one, y), weights, state, key)[0][0]

    slope = jax.grad(jax.jit(f) if order == "grad of jit" else f)
    assert (jax.jit(slope) if order == "jit of grad" else slope)(one) == 10


@clause("REV-3", "REV-4")
@pytest.mark.parametrize("where", ["before", "within", "repeated"])
def test_shared_state_is_replayed_as_it_was_met(tl, jax, jnp, key, where):
    class Growing(tl.Layer):
        def init_weights_and_state(self, input_signature):
            self.state = jnp.float32(0)

        def forward(self, x):
            self.state = self.state + 1
            return x * self.state

    shared, Half, one = Growing(), tl.ReversibleHalfResidual, jnp.float32(1)
    twice = Half(shared, shared)
    layer = {
        "before": tl.Serial(shared, twice),
        "within": tl.ReversibleSerial(Half(shared), twice),
        "repeated": tl.ReversibleSerial(Half(shared), twice, twice),
    }[where]
    weights, state = layer.init(tl.signature((one, one)), rng=key)

    def f(y):
        return layer.pure_fn((one, y), weights, state, key)[0][0]

    assert jax.grad(f)(one) == f(2 * one) - f(one)  # f is linear
    if where != "before":
        outputs, new_state = layer.pure_fn((one, one), weights, state, key)
        assert layer.reverse(outputs, weights, state, new_state, key) == (1, 1)
