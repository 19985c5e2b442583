"""Cases for spec/stack.md."""

import random
import re
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refnn.conformance.cases.fixtures import ready as ready
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical

WEIGHTS_MARKER = {"__marker_for_cached_weights_": ()}
STATE_MARKER = {"__marker_for_cached_state_": ()}


def plain(values):
    """Turn arrays into lists and numbers, and keep the nesting around them."""
    if isinstance(values, tuple | list):
        return tuple(map(plain, values))
    if isinstance(values, dict):
        return {name: plain(value) for name, value in values.items()}
    return np.asarray(values).tolist()


def counts(layer):
    return layer.n_in, layer.n_out


@pytest.fixture
def key(jax):
    return jax.random.PRNGKey(7)


@pytest.fixture
def numbers(jnp):
    def make(*values):
        arrays = tuple(jnp.asarray(value, np.float32) for value in values)
        return arrays if len(arrays) != 1 else arrays[0]

    return make


@pytest.fixture
def Scale(tl, numbers):
    class Scale(tl.Layer):
        def __init__(self, factor=3):
            super().__init__()
            self._factor = factor

        def init_weights_and_state(self, input_signature):
            self.weights = numbers(self._factor)

        def forward(self, x):
            return self.weights * x

    return Scale


@pytest.fixture
def Counter(tl, numbers):
    class Counter(tl.Layer):
        """Appends its count to the input, as a decimal digit."""

        def init_weights_and_state(self, input_signature):
            self.state = numbers(0)

        def forward(self, x):
            self.state = self.state + 1
            return 10 * x + self.state

    return Counter


@pytest.fixture
def KeyKeeper(tl):
    class KeyKeeper(tl.Layer):
        """Its weights are the key of `init`, and its state that of the last call."""

        def init_weights_and_state(self, input_signature):
            self.weights = self.state = self.rng

        def forward(self, x):
            self.state = self.rng
            return x

    return KeyKeeper


@pytest.fixture
def running_sum(tl):
    return tl.Fn("RunningSum", lambda x, total: (x + total, x + total), n_out=2)


@pytest.fixture
def positive(tl):
    return tl.Fn("Positive", lambda x: x > 0)


@clause("STACK-1")
def test_a_subclass_has_what_it_sets(tl, Scale, numbers):
    layer = Scale()
    assert plain(layer.init(tl.ShapeDtype(()))) == (3, ())
    assert plain((layer.weights, layer(numbers(2)))) == (3, 6)
    assert tl.Layer().init(tl.ShapeDtype(())) == (tl.EMPTY_WEIGHTS, tl.EMPTY_STATE) == ((), ())
    with pytest.raises(ValueError, match="weighs"):
        layer.weighs = 1.0


@clause("STACK-2")
def test_signatures(tl, jnp, Scale, Counter):
    x, one = jnp.ones((2, 3)), tl.ShapeDtype(())
    assert tl.signature([x, (x[0] > 0,)]) == [tl.ShapeDtype((2, 3)), (tl.ShapeDtype((3,), bool),)]
    assert tl.ShapeDtype([2]).replace(dtype=np.int32).as_tuple() == ((2,), np.int32)
    assert tl.to_list((x[0], x[:, 0])) == [[1, 1, 1], [1, 1]]
    layer = tl.Serial(Scale(), Counter(), tl.Dup())
    assert layer.weights_and_state_signature(tl.signature(x)) == ((one, (), ()), ((), one, ()))
    assert layer.weights == ((), (), ())
    layer.init(tl.signature(x))
    assert tuple(layer.output_signature(tl.signature(x))) == tl.signature((x, x))
    assert plain(layer.state) == ((), 0, ())


@clause("STACK-3")
def test_functions_as_layers(tl, numbers):
    layer = tl.Fn("Both", lambda a, b: (a + b, a * b), n_out=2)
    assert (counts(layer), plain(layer(numbers(2, 3)))) == ((2, 2), (5, 6))
    assert plain(tl.PureLayer(lambda xs: xs[0] - xs[1], n_in=2)(numbers(5, 3))) == 2
    assert plain(tl.Serial(tl.Fn("Two", lambda: numbers(2)), tl.Add())(numbers(1))) == 3
    for bad in (lambda x, y=1: x, lambda *xs: xs, lambda x, **options: x):
        with pytest.raises(ValueError):
            tl.Fn("Bad", bad)


@clause("STACK-3")
def test_a_value_passes_through_as_the_same_object(tl):
    x, y = np.ones(2), np.zeros(3)
    first, second = tl.Serial(tl.Swap(), tl.Parallel(None, []))((x, y))
    assert first is y
    assert second is x


@clause("STACK-4")
def test_older_spellings(tl, numbers):
    layer = tl.PureLayer(lambda x: 2 * x)
    assert plain(layer.forward(numbers(1), numbers(9))) == 2
    assert plain(layer.forward_with_state(numbers(1))) == (2, ())


@clause("STACK-5")
def test_only_a_call_keeps_state(tl, Scale, Counter, numbers, ready, key):
    x = numbers(1)
    layer = ready(tl.Serial(Scale(), Counter()), x)
    assert plain((layer(x), layer(x), layer.state)) == (31, 32, ((), 2))
    assert plain(layer.pure_fn(x, (numbers(4), ()), ((), numbers(7)), key)) == (48, ((), 8))
    assert plain((layer.weights, layer.state)) == ((3, ()), ((), 2))
    assert plain(layer(x, weights=(numbers(5), ()), state=((), numbers(5)))) == 56
    assert plain((layer.weights, layer.state)) == ((3, ()), ((), 6))


@clause("STACK-6")
def test_pure_fn_under_transformations(tl, jax, Scale, Counter, numbers, ready, key):
    layer = ready(tl.Serial(Scale(), Counter()), numbers(1))

    def f(weights, x):
        return layer.pure_fn(x, weights, layer.state, key)

    gradient, state = jax.jit(jax.grad(f, has_aux=True))(layer.weights, numbers(2))
    assert plain((gradient, state)) == ((20, ()), ((), 1))
    assert plain(jax.vmap(lambda x: f(layer.weights, x)[0])(numbers([1, 2]))) == [31, 61]
    assert plain((layer.weights, layer.state)) == ((3, ()), ((), 0))


@clause("STACK-6")
def test_threads_keep_their_own_weights(tl, Scale, numbers, key):
    both_inside = threading.Barrier(2, timeout=30)

    class Meet(Scale):
        def forward(self, x):
            both_inside.wait()
            y = super().forward(x)
            both_inside.wait()
            return y

    layer = Meet()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda w: layer.pure_fn(numbers(1), w, (), key)[0], numbers(2, 5)))
    assert (plain(results), layer.weights) == ((2, 5), ())


@clause("STACK-6")
def test_a_jitted_call_is_like_a_plain_one(tl, jax, Scale, Counter, numbers, ready):
    x = numbers(1)
    layer = ready(tl.Serial(Scale(), Counter()), x)
    jitted = jax.jit(layer)
    assert plain((jitted(x), jitted(x), layer.state)) == (31, 32, ((), 2))
    layer.weights = (numbers(5), ())
    assert plain(jitted(x)) == 53


@clause("STACK-7")
def test_serial(tl, numbers):
    assert counts(tl.Serial(tl.Add(), tl.Add())) == (3, 1)
    assert counts(tl.Serial(tl.Dup(), [[tl.Dup()]])) == (1, 3)
    assert counts(tl.Serial(tl.Drop(), tl.Dup())) == (2, 2)
    assert plain(tl.Serial(tl.Add())(numbers(1, 2, 3))) == (3, 3)
    for nothing in (tl.Serial(), tl.Serial(None), tl.Serial([])):
        assert (counts(nothing), plain(nothing(numbers(1, 2)))) == ((1, 1), (1, 2))
    for not_a_layer in (None, tl.Add, abs):
        with pytest.raises(ValueError):
            tl.Serial(tl.Dup(), not_a_layer)


@clause("STACK-7")
@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_serial_takes_any_numpy_array(tl, shape):
    assert tl.Serial(tl.Dup(), tl.Add())(np.ones(shape)).shape == shape


@clause("STACK-8")
def test_parallel(tl, numbers):
    layer = tl.Parallel(None, [tl.Add()], tl.Dup())
    assert (counts(layer), plain(layer(numbers(1, 2, 3, 4)))) == ((4, 4), (1, 5, 4, 4))
    for layers in ([tl.Add()], [tl.Fn("One", lambda: 1), None], [abs, None]):
        with pytest.raises(ValueError):
            tl.Parallel(*layers)


@clause("STACK-8")
@pytest.mark.parametrize("inputs", [(1, 2, 3), ([1, 2],)], ids=["surplus", "one array"])
def test_parallel_takes_just_its_inputs(tl, numbers, inputs):
    with pytest.raises(tl.LayerError):
        tl.Parallel(None, None)(numbers(*inputs))


@clause("STACK-9")
def test_branch_and_residual(tl, Scale, numbers, ready):
    layer, add = tl.Branch(tl.Add(), None, tl.Dup()), tl.Add()
    assert (counts(layer), plain(layer(numbers(1, 2)))) == ((2, 4), (3, 1, 1, 1))
    assert tl.Branch(add) is add
    assert plain(tl.Residual(tl.Dup())(numbers(3))) == (6, 3)
    x = numbers(1)
    assert plain(ready(tl.Residual(Scale(2), Scale(3), shortcut=Scale(10)), x)(x)) == 16
    with pytest.raises(ValueError):
        tl.Branch(tl.Fn("One", lambda: 1), None)


@clause("STACK-10")
def test_select(tl, numbers):
    stack = numbers(1, 2, 3)
    assert plain(tl.Select([2, 0, 0])(stack)) == (3, 1, 1)
    assert plain(tl.Select([2])(stack)) == 3
    assert tl.Select([], n_in=3)(stack) == ()
    assert plain(tl.Serial(tl.Select([1]))(stack)) == (2, 3)
    assert plain(tl.Serial(tl.Select([0], n_in=2))(stack)) == (1, 3)
    assert tl.Select([-1]).n_in == 0
    with pytest.raises(ValueError):
        tl.Select([])


@clause("STACK-11")
def test_small_layers(tl, numbers):
    for layer, inputs, outputs in [
        (tl.Drop(), [1], ()),
        (tl.Dup(), [1], (1, 1)),
        (tl.Swap(), [1, 2], (2, 1)),
        (tl.Add(), [2, 3], 5),
        (tl.Multiply(), [2, 3], 6),
        (tl.SubtractTop(), [1, 3], 2),
        (tl.Gate(), [10, 0.25, 2], 4),
        (tl.Concatenate(3), [[[1]], [[2]], [[3]]], [[1, 2, 3]]),
        (tl.Concatenate(axis=0), [[[1]], [[2]]], [[1], [2]]),
        (tl.Split(), [[[1, 2]]], ([[1]], [[2]])),
    ]:
        assert plain(layer(numbers(*inputs))) == outputs
    a, b, c = numbers(1, 2, 3)
    assert plain(tl.FlattenList()([[a, (b, [c])]])) == (1, 2, 3)


@clause("STACK-12")
def test_side_outputs(tl, numbers):
    steps = [tl.Fn("Step", lambda x: (x + 1, 10 * x), n_out=2) for _ in range(3)]
    assert plain(tl.SerialWithSideOutputs(steps)(numbers(1))) == (4, 10, 20, 30)
    assert plain(tl.SerialWithSideOutputs(steps[:2], [1, 0])(numbers(1))) == (3, 20, 10)


@clause("STACK-13")
def test_printing(tl):
    assert str(tl.Select([1, 0, 0])) == "Select[1,0,0]_in2_out3"
    assert (str(tl.Select((0,))), str(tl.Drop())) == ("Select(0,)", "Drop_out0")
    layer = tl.Serial(tl.Branch(None, [], tl.Dup()), tl.Concatenate(4, axis=0), name="Net")
    lines = ["Net[", "  Branch_out4[", "    None", "    []", "    Dup_out2", "  ]"]
    assert repr(layer) == "\n".join([*lines, "  Concatenate_axis0_in4", "]"])


@clause("STACK-14")
def test_weights_nest_as_layers_do(tl, Scale, numbers, ready):
    inner = Scale()
    layer = ready(tl.Residual(inner), numbers(1))
    assert plain(layer.weights) == (((), ((), 3)), ())
    inner.weights = numbers(4)
    assert plain(layer.weights) == (((), ((), 4)), ())
    layer.weights = (((), ((), numbers(5))), ())
    assert plain(inner.weights) == 5
    with pytest.raises(ValueError):
        layer.weights = ((),)


@clause("STACK-14")
def test_flat_lists_fit_another_nesting(tl, Scale, Counter, numbers, ready):
    x, shared = numbers(1), Scale(2)
    layer = ready(tl.Serial(shared, tl.Serial(Counter(), shared, Scale(5))), x)
    flat = tl.flatten_weights_and_state(layer.weights, layer.state)
    assert plain(flat) == ((2, 5), (0,))
    like = tl.Serial(Scale(), Scale(), Counter()).weights_and_state_signature(tl.signature(x))
    assert plain(tl.unflatten_weights_and_state(*flat, like)) == ((2, 5, ()), ((), (), 0))


@clause("STACK-15")
def test_later_uses_hold_markers(tl, jax, Scale, numbers, ready, key):
    x, shared = numbers(1), Scale()
    layer = ready(tl.Serial(shared, shared), x)
    assert layer.weights[1] is tl.GET_WEIGHTS_FROM_CACHE
    assert layer.state[1] is tl.GET_STATE_FROM_CACHE
    gradient = jax.grad(lambda w: layer.pure_fn(x, w, layer.state, key)[0])(layer.weights)
    assert plain(gradient) == (6, WEIGHTS_MARKER)


@clause("STACK-15")
def test_a_shared_layer_has_the_key_of_its_last_position(tl, jax, KeyKeeper, numbers, ready, key):
    shared = KeyKeeper()
    layer = ready(tl.Serial(shared, KeyKeeper(), shared), numbers(1))
    assert plain(layer.weights[0]) == plain(jax.random.split(key, 3)[2])


@clause("STACK-15")
@pytest.mark.parametrize("order", [1, -1])
def test_sharing_holds_inside_chunk(tl, jax, Scale, numbers, ready, key, order):
    x, shared = numbers([1, 2, 3, 4]), Scale()
    layer = ready(tl.Serial([shared, tl.Chunk(shared, 2)][::order]), x)
    gradient = jax.grad(lambda w: layer.pure_fn(x, w, layer.state, key)[0].sum())(layer.weights)
    assert plain(jax.tree.leaves(gradient)) == (60,)


@clause("STACK-16")
def test_only_the_first_use_changes_state(tl, Counter, numbers, ready):
    x, shared = numbers(0), Counter()
    layer = ready(tl.Serial(shared, shared), x)
    assert plain((layer(x), layer(x), layer.state)) == (12, 23, (2, STATE_MARKER))


@clause("STACK-16")
def test_all_later_uses_see_the_same_state(tl, Counter, numbers, ready):
    x, shared = numbers(0), Counter()
    assert plain(ready(tl.Serial(shared, shared, shared), x)(x)) == 122


@clause("STACK-17")
def test_keys_split_by_position(tl, jax, KeyKeeper, numbers, ready, key):
    x, split = numbers(1), jax.random.split
    layer = ready(tl.Serial(tl.Serial(KeyKeeper()), tl.Branch(None, KeyKeeper())), x)

    def keys(root):
        first, second = split(root)
        return plain(((split(first, 1)[0],), ((), ((), split(split(second)[1])[1]))))

    assert plain(layer.weights) == keys(key)
    for _ in range(2):
        layer(x)
        assert plain(layer.state) == keys(key)
    other = jax.random.PRNGKey(1)
    assert plain(layer.pure_fn(x, layer.weights, layer.state, other)[1]) == keys(other)


@clause("STACK-17", "RND-32")
@pytest.mark.parametrize("kind", ["Serial", "Parallel", "Cond"])
def test_keys_are_split_in_the_original_layout(backend, tl, jax, KeyKeeper, numbers, key, kind):
    """There `split(key, n)[i]` depends on `n`, and is not `fold_in(key, i)`."""
    x, keeper = (numbers(1), numbers(1)), KeyKeeper()
    layer = getattr(tl, kind)(KeyKeeper(), keeper)
    with jax.random.threefry_partitionable(False):
        layer.init(tl.signature(x), rng=key)
        layer(x)
        expected = jax.random.split(key, 3 if kind == "Cond" else 2)[1]
    assert plain(keeper.weights) == plain(keeper.state) == plain(expected)


@clause("STACK-17", "REV-4", "RND-32")
def test_a_reversal_has_the_keys_of_the_original_layout(backend, tl, jax, jnp, ready, key):
    x = jnp.zeros(32), jnp.ones(32)
    layer = ready(tl.ReversibleSerial(tl.ReversibleHalfResidual(tl.Dropout(0.5))), x)
    with jax.random.threefry_partitionable(False):
        y, state = layer.pure_fn(x, layer.weights, layer.state, key)
        assert plain(layer.reverse(y, layer.weights, layer.state, state, key)) == plain(x)


@clause("STACK-17")
def test_keys_of_wrapped_layers(tl, jax, KeyKeeper, numbers, ready, key):
    x = numbers([[1], [2], [3]])
    for wrap, expected in [
        (lambda layer: tl.Scan(layer, n_carry=0), jax.random.fold_in(key, 2)),
        (tl.Cache, key),
        (tl.BatchLeadingAxes, key),
    ]:
        inner = KeyKeeper()
        ready(wrap(inner), x)(x)
        assert plain((inner.weights, inner.state)) == plain((jax.random.split(key, 1)[0], expected))


@clause("STACK-17")
def test_the_default_key_comes_from_python(tl, jax):
    before = random.getstate()
    seed = random.randint(0, 2**31 - 1)
    random.setstate(before)
    assert plain(tl.Layer().rng) == plain(jax.random.PRNGKey(seed))


@clause("STACK-18")
def test_a_layer_that_runs_its_sublayers(tl, jax, Scale, Counter, numbers, ready, key):
    class Total(tl.Layer):
        def __init__(self, *layers):
            super().__init__()
            self._sublayers = layers

        def init_weights_and_state(self, input_signature):
            made = [layer.init(input_signature, use_cache=True) for layer in self.sublayers]
            self.weights, self.state = zip(*made)

        def forward(self, x):
            parts = zip(self.sublayers, self.weights, self.state)
            outputs, self.state = zip(*[f.pure_fn(x, w, s, self.rng, True) for f, w, s in parts])
            return sum(outputs)

    x, shared = numbers(1), Scale()
    layer = ready(tl.Serial(shared, Total(shared, Counter(), Scale(2))), x)
    assert plain(layer.weights) == (3, (WEIGHTS_MARKER, (), 2))
    run = jax.value_and_grad(lambda w: layer.pure_fn(x, w, layer.state, key), has_aux=True)
    (y, state), gradient = run(layer.weights)
    assert plain((y, state[1][1], gradient)) == (46, 1, (18, (WEIGHTS_MARKER, (), 3)))


@clause("STACK-18")
def test_a_sublayer_that_is_not_listed_raises(tl, Scale, numbers, ready):
    class Forgetful(tl.Layer):
        def __init__(self):
            super().__init__()
            self._scale = Scale()

        def init_weights_and_state(self, input_signature):
            self._scale.init(input_signature)

        def forward(self, x):
            return self._scale(x)

    with pytest.raises(tl.LayerError):
        ready(Forgetful(), numbers(1))(numbers(1))


@clause("STACK-19")
@pytest.mark.parametrize("jitted", [False, True])
def test_a_gradient_of_ones_own(tl, jax, Scale, numbers, ready, key, jitted):
    class Odd(Scale):
        has_backward = True

        def backward(self, inputs, output, grad, weights, state, new_state, rng):
            return grad * output, 100 * inputs + weights

    layer = ready(tl.Serial(Odd()), numbers(2))

    def f(x, weights):
        return 5 * layer.pure_fn(x, weights, layer.state, key)[0]

    gradients = jax.grad(jax.jit(f) if jitted else f, (0, 1))(numbers(2), layer.weights)
    assert plain(gradients) == (30, (203,))


@clause("STACK-20")
def test_scan_carries(tl, running_sum, numbers, ready):
    inputs = numbers([1, 2, 3], 10)
    layer = ready(tl.Scan(running_sum), inputs)
    assert plain((layer(inputs), layer(inputs))) == (([11, 13, 16], 16),) * 2
    assert layer.state == ((), ())
    with pytest.raises(tl.LayerError):
        layer((inputs[0], inputs[1].astype(np.int32)))


@clause("STACK-20")
def test_scan_goes_on_in_predict_mode(tl, running_sum, numbers, ready):
    inputs = numbers([1, 2, 3], 10)
    layer = ready(tl.Scan(running_sum, mode="predict"), inputs)
    assert plain((layer(inputs), layer(inputs))) == (([11, 13, 16], 16), ([17, 19, 22], 22))
    assert plain(layer.state) == ((), (22,))


@clause("STACK-20")
def test_scan_swaps_the_axis(tl, jnp):
    x = jnp.arange(24.0).reshape(2, 3, 4)
    layer = tl.Scan(tl.Fn("FirstColumn", lambda x: x[:, :1]), axis=2, n_carry=0)
    assert_identical(np.asarray(layer(x)), np.asarray(x)[:1])


@clause("STACK-20")
@pytest.mark.parametrize("axis", [2, -1])
def test_init_sees_the_slices_of_a_call(tl, jnp, ready, axis):
    x = jnp.ones((2, 3, 4))
    layer = ready(tl.Scan(tl.Dense(5, use_bias=False), axis=axis, n_carry=0), x)
    assert (layer.weights[0].shape, layer(x).shape) == ((2, 5), (5, 3, 4))


@clause("STACK-21")
def test_chunk(tl, Counter, numbers, ready):
    x, centre = numbers([1, 2, 3, 4]), tl.Fn("Centre", lambda x: x - x.mean())
    assert plain(ready(tl.Chunk(centre, 2), x)(x)) == [-0.5, 0.5, -0.5, 0.5]
    for size in (3, 8):
        assert plain(ready(tl.Chunk(centre, size), x)(x)) == [-1.5, -0.5, 0.5, 1.5]
    assert plain(ready(tl.Chunk(Counter(), 2), x)(x)) == [11, 21, 32, 42]
    assert tl.Chunk(centre, 0) is centre
    with pytest.raises(tl.LayerError, match="Chunk size 3 must divide batch size 4"):
        tl.Chunk(centre, 3, pass_unchunkable=False)(x)


@clause("STACK-21")
def test_no_activation_of_the_whole_batch_is_kept(tl, jax, jnp, key):
    x, widen = jnp.ones((10, 1)), tl.Fn("Wide", lambda x: jnp.sin(x * jnp.arange(7.0)).sum(1))

    def shapes(layer):
        weights, state = layer.init(tl.signature(x))
        gradient = jax.grad(lambda x: layer.pure_fn(x, weights, state, key)[0].sum())
        return str(jax.make_program(gradient)(x))

    assert "[10,7]" in shapes(widen)
    assert not re.search(r"\[(10|5,2),7]", shapes(tl.Chunk(widen, 2)))


@clause("STACK-22")
def test_cond_runs_one_branch(tl, Counter, positive, numbers, ready):
    layer = ready(tl.Cond(positive, Counter(), Counter()), numbers(1, 5))
    outputs = [layer(numbers(sign, 5)) for sign in (1, 1, -1)]
    assert (counts(layer), plain(outputs), plain(layer.state)) == ((2, 1), (51, 52, 51), ((), 2, 1))
    assert plain(ready(tl.Cond(positive, Counter()), numbers(1, 5))(numbers(-1, 5))) == 5


@clause("STACK-22")
def test_branches_must_agree(tl, positive, numbers, ready):
    for layers in ([positive, tl.Dup()], [positive, tl.Add(), tl.Swap()], [tl.Dup(), positive]):
        with pytest.raises(ValueError):
            tl.Cond(*layers)
    inputs = numbers(1, [1, 2])
    with pytest.raises(tl.LayerError):
        ready(tl.Cond(positive, tl.Fn("Sum", lambda x: x.sum())), inputs)(inputs)


@clause("STACK-23")
def test_cache(tl, Counter, numbers, ready):
    with pytest.raises(tl.LayerError):
        tl.Cache(tl.Dup())(numbers(1))
    layer = ready(tl.Cache(Counter()), numbers(1))
    assert plain(layer.state) == ((), 0)
    assert plain((layer(numbers(1)), layer(numbers(2)), layer.state)) == (11, 11, (11, 1))
    assert plain(ready(layer, numbers(1))(numbers(2))) == 21


@clause("STACK-24")
def test_batch_leading_axes(tl, jnp):
    def row_numbers(x):
        assert x.shape == (6, 4)
        return jnp.arange(6)

    layer = tl.BatchLeadingAxes(tl.Fn("RowNumbers", row_numbers))
    assert plain(layer(jnp.ones((2, 3, 4)))) == [[0, 1, 2], [3, 4, 5]]


@clause("STACK-24")
def test_bidirectional(tl, jax, jnp, Scale, numbers, ready):
    x, forward = numbers([[[1], [2], [3]]]), Scale(1)
    sums = tl.Fn("Sums", lambda x: jnp.cumsum(x, 1))
    layer = ready(tl.Bidirectional(tl.Serial(forward, sums)), x)
    forward.weights = numbers(10)
    assert plain(jax.tree.leaves(layer.weights)) == (10, 1)
    assert plain(layer(x)) == [[[10, 6], [30, 5], [60, 3]]]
    assert plain(ready(tl.Bidirectional(sums, merge_layer=tl.Add()), x)(x)) == [[[7], [8], [9]]]


@clause("STACK-25")
def test_print_shape(tl, jnp, capsys):
    inputs, layer = (jnp.ones((2, 3)), jnp.arange(4)), tl.PrintShape(2, "hi")
    with unittest.TestCase().assertLogs() as logs:
        outputs = layer(inputs)
    line = "PrintShape: hi: [(2, 3)[float32], (4,)[int32]]"
    assert capsys.readouterr().out == line + "\n"
    assert [record.getMessage() for record in logs.records] == [line]
    assert (str(layer), plain(outputs)) == ("PrintShape_2_in2_out2", plain(inputs))


@clause("STACK-26")
@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ("ab,b", [(2, 3), (3,)], [(2, 3), (2,)]),
        ("a2,", [(5, 2), ()], [(5, 3), ()]),
        ("...a,b...", [(2, 3, 4), (5, 2, 3)], [(2, 3, 4), (5, 3, 2)]),
        ("a...b,b", [(2, 3), (3,)], [(3,), (3,)]),
    ],
)
def test_assert_shape(tl, jnp, spec, good, bad):
    assert [y.shape for y in tl.AssertShape(spec)(tuple(map(jnp.ones, good)))] == good
    with pytest.raises(tl.LayerError):
        tl.AssertShape(spec)(tuple(map(jnp.ones, bad)))


@clause("STACK-26")
def test_inputs_and_outputs_share_letters(tl, jnp):
    def transpose():
        return tl.Fn("Transpose", lambda x: x.T)

    def checkers(spec):
        @tl.assert_shape(spec)
        class Transpose(tl.Layer):
            def __init__(self):
                super().__init__()

            def forward(self, x):
                return x.T

        return tl.AssertFunction(spec, transpose()), tl.assert_shape(spec)(transpose)(), Transpose()

    for right, wrong in zip(checkers("ab->ba"), checkers("ab->ab")):
        assert right(jnp.ones((2, 3))).shape == (3, 2)
        assert right(jnp.ones((4, 1))).shape == (1, 4)
        with pytest.raises(tl.LayerError):
            wrong(jnp.ones((2, 3)))


@clause("STACK-27")
def test_wrong_numbers_of_inputs_fail(tl, numbers):
    for layer, inputs in [
        (tl.Add(), (1, 2, 3)),
        (tl.Add(), ([1, 2],)),
        (tl.Serial(tl.Add()), ([1, 2],)),
        (tl.Serial(tl.Add(), tl.Add()), (1, 2)),
        (tl.Parallel(tl.Add(), None), (1, 2)),
        (tl.Serial(tl.Fn("Nothing", lambda x: None), tl.Dup()), (1,)),
    ]:
        with pytest.raises(tl.LayerError):
            layer(numbers(*inputs))


@clause("STACK-27")
@pytest.mark.parametrize("n_out", [1, 3])
def test_a_wrong_number_of_outputs_fails(tl, numbers, n_out):
    with pytest.raises(tl.LayerError, match="Twice"):
        tl.Serial(tl.Fn("Twice", lambda x: (x, x), n_out))(numbers(1))


@clause("STACK-27")
@pytest.mark.parametrize(("values", "cause"), [((1, 2), "ValueError"), ((1,), "TypeError")])
def test_the_cause_of_running_short(tl, numbers, values, cause):
    with pytest.raises(tl.LayerError, match=cause):
        tl.Serial(tl.Add(), tl.Add())(numbers(*values))


@clause("STACK-28")
def test_one_error_shows_the_path(tl, Counter, numbers, ready):
    original = ZeroDivisionError("too wide")

    def refuse_vectors(x):
        if x.shape:
            raise original
        return x

    inner = tl.Serial(tl.Fn("Picky", refuse_vectors), name="Inner")
    layer = ready(tl.Serial(Counter(), inner, name="Outer"), numbers(1))
    with pytest.raises(tl.LayerError, match="ZeroDivisionError: too wide") as caught:
        layer(numbers([1, 2]))
    assert caught.value.__cause__ is original
    for name, line in zip(
        ["Outer", "Inner", "Picky"], str(caught.value).splitlines()[1:], strict=True
    ):
        assert all(part in line for part in (name, "test_stack.py:", "float32[2]"))
    assert plain(layer.state) == (0, ((),))


@clause("STACK-28")
def test_bad_weights_fail_and_change_nothing(tl, Scale, numbers, key):
    x, layer = numbers([1, 2]), tl.Serial(Scale(), tl.Serial(Scale()), tl.Add())
    with pytest.raises(tl.LayerError, match="Add"):
        layer.init(tl.signature(x))
    assert layer.weights == ((), ((),), ())
    with pytest.raises(tl.LayerError, match="init"):
        layer((x, x))
    layer.init(tl.signature((x, x)))
    for weights in [(x, (x, x), ()), (x, ((x, x),), ()), x]:
        with pytest.raises(tl.LayerError, match="weights"):
            layer.pure_fn((x, x), weights, layer.state, key)
    with pytest.raises(tl.LayerError):
        layer.weights = (x, (), ())
    assert plain(layer.weights) == (3, (3,), ())


@clause("STACK-29")
def test_a_file_restores_weights_and_state(tl, Scale, Counter, numbers, ready, tmp_path):
    x, path = numbers(1), str(tmp_path / "model")
    layer = ready(tl.Serial(Scale(5), Counter()), x)
    layer(x)
    layer.save_to_file(path, input_signature=tl.signature(x))
    other = tl.Serial(tl.Serial(Scale()), Counter())
    assert plain(other.init_from_file(path)) == (((5,), ()), (((),), 1))
    assert plain(other(x)) == 52
    other.init_from_file(path, weights_only=True, input_signature=tl.signature(x))
    assert plain(other(x)) == 51


@clause("STACK-29")
def test_a_file_of_weights_alone_must_fit(tl, Scale, Counter, numbers, ready, tmp_path):
    x, path = numbers(1), str(tmp_path / "model")
    ready(tl.Serial(Scale(5), Scale(6)), x).save_to_file(path, weights_only=True)
    layer = ready(tl.Serial(Scale(), Counter(), Scale()), x)
    layer(x)
    assert plain(layer.init_from_file(path)) == ((5, (), 6), ((), 1, ()))
    for misfit in (tl.Serial(Scale()), tl.Serial(Scale(), Scale([1, 2]))):
        before = plain(ready(misfit, x).weights)
        with pytest.raises(tl.LayerError):
            misfit.init_from_file(path)
        assert plain(misfit.weights) == before


@clause("STACK-30")
def test_variables_are_read_where_used(tl, variables, Scale, numbers, ready, tmp_path):
    x, shared = numbers([1, 2]).astype(np.float16), Scale()
    layer = ready(tl.Serial(shared, tl.Chunk(shared, 1)), x)
    layer.save_to_file(tmp_path / "model")
    layer.weights = variables.from_tree(layer.weights, variables.create_autocast_variable)
    weight = shared.weights
    weight.assign(2.0)
    with variables.enable_auto_cast_variables(np.float16), variables.GradientTape() as tape:
        y = layer(x)
    assert_identical(np.asarray(y), np.array([4, 8], np.float16))
    assert_identical(np.asarray(tape.gradient(y, weight)), np.float32(12))
    layer.init_from_file(tmp_path / "model")
    assert shared.weights is weight
    assert_identical(np.asarray(layer(x)), np.array([9, 18], np.float32))


@clause("STACK-31")
def test_modules_as_a_layer(tl, hk, jax, numbers, ready, key):
    def net(x, y):
        y = hk.Linear(2)(x + y)
        return hk.dropout(hk.next_rng_key(), 0.5, y), hk.ExponentialMovingAverage(0.5)(y)

    inputs, (own_key,) = numbers([[1, 2]], [[3, 4]]), jax.random.split(key, 1)
    layer = ready(tl.Serial(tl.from_module(net, n_in=2, n_out=2)), inputs)
    pure = hk.transform_with_state(net)
    params, state = pure.init(own_key, *(0 * x for x in inputs))
    assert plain((layer.weights, layer.state)) == plain(((params,), (state,)))
    assert plain((layer(inputs), layer.state[0])) == plain(
        pure.apply(params, state, own_key, *inputs)
    )


@clause("STACK-32")
def test_a_layer_as_a_module(tl, hk, Scale, Counter, numbers, key):
    x, shared = numbers(1), Scale()
    layer = tl.Serial(shared, Counter(), shared)
    model = hk.transform_with_state(lambda x: tl.to_module(layer, "net")(x))
    params, state = model.init(key, x)
    assert plain(params) == {"net": {"weights_0": 3}}
    y, state = model.apply(params, state, None, x)
    assert plain((y, state)) == (93, {"net": {"state": ((), 1, STATE_MARKER)}})
    assert layer.weights == ((), (), WEIGHTS_MARKER)

    def doubled(x):
        with hk.custom_getter(lambda next_getter, value, _: next_getter(2 * value)):
            return tl.to_module(shared, "net")(x)

    model = hk.transform(doubled)
    assert plain(model.apply(model.init(key, x), None, x)) == 6


@clause("STACK-32")
def test_a_module_draws_keys_and_keeps_late_state(tl, hk, jax, KeyKeeper, numbers, key):
    x = numbers(1)
    model = hk.transform_with_state(lambda x: tl.to_module(tl.Cache(KeyKeeper()), "net")(x))
    params, state = model.init(key, x)
    assert state["net"]["state"][0] == ()
    _, state = model.apply(params, state, key, x)
    assert plain(state["net"]["state"]) == plain((x, jax.random.split(key)[1]))
    assert plain(model.apply(params, state, key, numbers(2))[0]) == 1


@clause("STACK-32")
def test_hooks_meet_the_weights_of_modules_once(tl, hk, jnp, Scale, numbers, key):
    def net(x):
        inner = tl.from_module(lambda x: x * hk.get_parameter("w", [], init=jnp.ones))
        with (
            hk.custom_creator(lambda create, *args: 2 * create(*args[:3])),
            hk.custom_getter(lambda next_getter, value, _: next_getter(10 * value)),
        ):
            return tl.to_module(tl.Serial(inner, Scale(3)), "net")(x)

    model = hk.transform(net)
    params = model.init(key, numbers(1))
    assert plain(params) == {"net": {"weights_0_~_w": 2, "weights_1": 6}}
    assert plain(model.apply(params, None, numbers(1))) == 20 * 60


@clause("STACK-32")
def test_weights_may_not_share_a_name(tl, hk, jnp, numbers, key):
    class Ambiguous(tl.Layer):
        def init_weights_and_state(self, input_signature):
            self.weights = {"q": {"proj_w": jnp.ones(2)}, "q_proj": {"w": jnp.zeros(2)}}

    with pytest.raises(ValueError, match="weights_q_proj_w"):
        hk.transform(lambda x: tl.to_module(Ambiguous())(x)).init(key, numbers(1))


@clause("STACK-28")
def test_missing_weights_are_no_empty_array(tl, Scale, numbers):
    with pytest.raises(tl.LayerError, match="has no weights"):
        tl.Serial(Scale())(numbers([[1], [2]]))


@clause("STACK-19")
def test_backward_sees_the_weights_of_the_call(tl, jax, Scale, numbers, ready, key):
    class Own(Scale):
        has_backward = True

        def backward(self, inputs, output, grad, *_):
            return grad * self.weights, grad * inputs

    layer = ready(Own(2), numbers(1))
    assert jax.grad(lambda x: layer.pure_fn(x, numbers(5), (), key)[0])(numbers(1)) == 5


@clause("STACK-29")
def test_asking_for_a_signature_leaves_a_layer_uninitialized(tl, Scale, numbers, ready, tmp_path):
    x, path, blank = numbers(1), str(tmp_path / "model"), tl.Serial(Scale())
    ready(tl.Serial(Scale(5)), x).save_to_file(path, True, tl.signature(x))
    blank.weights_and_state_signature(tl.signature(x))
    assert plain(blank.init_from_file(path, weights_only=True)[0]) == (5,)


@clause("STACK-29")
def test_the_state_in_a_file_must_fit(tl, Scale, numbers, ready, tmp_path):
    x, wider, path = numbers([1]), numbers([1, 2]), str(tmp_path / "model")
    layer, other = ready(tl.Cache(Scale(5)), x), ready(tl.Cache(Scale(5)), wider)
    layer(x), other(wider)
    layer.save_to_file(path, input_signature=tl.signature(x))
    assert plain(layer.init_from_file(path)[1]) == ([5], ())
    with pytest.raises(tl.LayerError, match="weights_only"):
        other.init_from_file(path)
    assert plain(other.state) == ([5, 10], ())


@clause("STACK-29")
def test_the_weights_in_a_file_must_fit(tl, Scale, numbers, ready, tmp_path):
    x, path = numbers(1), str(tmp_path / "model")
    ready(tl.Serial(Scale(5)), x).save_to_file(path, input_signature=tl.signature(x))
    with pytest.raises(tl.LayerError):
        tl.Serial(Scale([1, 2])).init_from_file(path)


@clause("STACK-22")
def test_a_layer_in_both_branches_advances_in_either(tl, Counter, positive, numbers, ready):
    shared = Counter()
    layer = ready(tl.Serial(tl.Cond(positive, shared, tl.Serial(shared)), shared), numbers(1, 0))
    outputs = [layer(numbers(sign, 0)) for sign in (1, -1, -1, 1)]
    assert plain((outputs, shared.state)) == ((12, 23, 34, 45), 4)


@clause("STACK-33")
@pytest.mark.parametrize("initialized", [True, False])
def test_a_kernel_and_a_bias_cannot_change_places(tl, jnp, ready, initialized):
    layer, w, b = tl.Dense(3), jnp.ones((3, 3)), jnp.zeros(3)
    if initialized:
        ready(layer, b)
    with pytest.raises(ValueError):
        layer.weights = (b, w)
    layer.weights = [w, b]
    assert plain(layer(b + 1)) == [3, 3, 3]


@clause("STACK-33")
@pytest.mark.parametrize("route", ["set", "call", "pure_fn", "uninitialized"])
@pytest.mark.parametrize("part", ["weights", "state"])
@pytest.mark.parametrize("fault", ["size", "rank", "structure"])
def test_values_that_would_broadcast_are_refused(tl, jnp, ready, key, route, part, fault):
    x = jnp.ones((2, 3))
    layer = ready(tl.Serial(tl.BatchNorm((0,))), x)
    values = {"weights": layer.weights, "state": layer.state}
    before, ((first, *rest),) = plain(values), values[part]
    wrong = {"size": first[..., :1], "rank": first[None], "structure": (first,)}[fault]
    values[part] = ((wrong, *rest),)
    with pytest.raises(ValueError if route == "set" else tl.LayerError, match=part):
        if route == "set":
            setattr(layer, part, values[part])
        elif route == "call":
            layer(x, **values)
        else:
            other = layer if route == "pure_fn" else tl.Serial(tl.BatchNorm((0,)))
            other.pure_fn(x, values["weights"], values["state"], key)
    assert plain({"weights": layer.weights, "state": layer.state}) == before


@clause("STACK-33")
def test_a_layer_of_ones_own_is_checked_too(tl, Scale, Counter, numbers, ready):
    x = numbers([1, 2])
    scale, counter = ready(Scale(), x), ready(Counter(), x)
    with pytest.raises(ValueError):
        counter.state = x
    scale.weights = x
    with pytest.raises(tl.LayerError, match="weights"):
        scale(x)


@clause("STACK-33")
def test_values_may_fit_other_inputs_than_those_of_init(tl, jnp, ready):
    layer = ready(tl.Dense(1), jnp.ones(2))
    assert plain(layer(jnp.ones(5), weights=(jnp.ones((5, 1)), jnp.ones(1)))) == [6]


@clause("STACK-33")
def test_state_may_grow_where_forward_grows_it(tl, numbers, ready):
    class Total(tl.Layer):
        def init_weights_and_state(self, input_signature):
            self.state = numbers(0)

        def forward(self, x):
            self.state = self.state + x
            return self.state

    x = numbers([1, 2])
    layer, other = ready(Total(), x), ready(Total(), x)
    assert plain((layer(x), layer(x))) == ([1, 2], [2, 4])
    other.state = layer.state
    assert plain(other(x)) == [3, 6]
