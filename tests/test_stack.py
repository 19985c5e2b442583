"""Combinators against a model of the stack, the cost of `init`, and the wording of errors."""

import copy
import gc
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest

import refnn
from refnn import numpy as jnp
from refnn import stack as tl
from refnn.stack import loops, machine, nesting

KEY = refnn.random.PRNGKey(0)


def model(tree, stack):
    """Pop a tree's inputs from a list, top first, and return its outputs."""
    kind, *parts = tree
    if kind == "leaf":
        n_in, function = parts
        return list(function([stack.pop(0) for _ in range(n_in)]))
    if kind == "parallel":
        return [y for part in parts for y in model(part, stack)]
    if kind == "branch":
        copies = [list(stack) for _ in parts]
        outputs = [y for part, own in zip(parts, copies) for y in model(part, own)]
        stack[:] = min(copies, key=len)
        return outputs
    made = 0  # in series: how many values at the top are the parts' own
    for part in parts:
        height = len(stack)
        outputs = model(part, stack)
        made = max(made - (height - len(stack)), 0) + len(outputs)
        stack[:0] = outputs
    return [stack.pop(0) for _ in range(made)]


class Mix(tl.Layer):
    """Each output depends on the weight, and on every input and its position."""

    def init_weights_and_state(self, input_signature):
        self.weights = refnn.random.randint(self.rng, (), 1, 100)

    def mixed(self, xs):
        total = sum((i + 2) * x for i, x in enumerate(xs))
        return tuple((self.weights * total + j) % 1009 for j in range(self.n_out))

    def forward(self, inputs):
        outputs = self.mixed(inputs if self.n_in != 1 else [inputs])
        return outputs[0] if self.n_out == 1 else outputs


def random_tree(draw, depth, made):
    """Return a layer, and its tree for the model. One that was `made` before may come again."""
    kind = draw.choice(["serial", "parallel", "branch"] * depth + ["mix", "select", "again"])
    if kind == "again" and made:
        return draw.choice(made)
    if kind == "select":
        indices = draw.choices(range(3), k=draw.randint(1, 3))
        return tl.Select(indices), ("leaf", max(indices) + 1, lambda xs: [xs[i] for i in indices])
    if kind in ("mix", "again"):
        layer = Mix(draw.randint(1, 3), draw.randint(0, 3))
        tree = "leaf", layer.n_in, layer.mixed
    else:
        layers, trees = zip(
            *[random_tree(draw, depth - 1, made) for _ in range(draw.randint(2, 3))]
        )
        layer, tree = getattr(tl, kind.title())(*layers), (kind, *trees)
    made.append((layer, tree))
    always = tl.Fn("Always", lambda: True)
    wrappers = [lambda x: tl.Chunk(x, 2), tl.BatchLeadingAxes, lambda x: tl.Cond(always, x, x)]
    return (draw.choice(wrappers)(layer) if draw.random() < 0.15 else layer), tree


@pytest.mark.parametrize("seed", range(60))
def test_random_trees_agree_with_the_model(seed):
    layer, tree = random_tree(random.Random(seed), 3, [])
    layer = tl.Serial(layer)
    inputs = tuple(
        jnp.asarray(np.random.default_rng(seed).integers(0, 1009, (layer.n_in + 2, 4, 1)))
    )
    weights, state = layer.init(tl.signature(inputs), KEY)
    stack = list(inputs)
    outputs = model(tree, stack)
    assert (len(inputs) - len(stack), len(outputs)) == (layer.n_in, layer.n_out)
    assert tl.to_list(layer(inputs)) == tl.to_list(outputs + stack)
    jitted, _ = refnn.jit(layer.pure_fn)(inputs, weights, state, KEY)
    assert tl.to_list(jitted) == tl.to_list(outputs + stack)
    with pytest.raises(tl.LayerError):
        layer(inputs[: layer.n_in - 1])


def test_init_runs_each_layer_once_however_deep():
    calls = []
    layer = tl.Serial(tl.Dense(2), tl.Fn("Count", lambda x: calls.append(x) or x))
    for wrap in [tl.Residual, lambda x: tl.Chunk(x, 2), tl.BatchLeadingAxes, tl.Serial] * 4:
        layer = wrap(layer)
    layer.init(tl.ShapeDtype((2, 2)))
    assert len(calls) == 1
    assert calls[0].traced


@pytest.mark.parametrize("transform", [lambda f: f, refnn.grad], ids=["forward", "gradient"])
def test_a_jitted_mlp_is_the_program_of_the_modules(transform):
    x = jnp.ones((4, 3))
    layer = tl.Serial(tl.Dense(8), tl.Relu(), tl.Dense(2))
    modules = refnn.transform(lambda x: refnn.nets.MLP([8, 2])(x))
    weights, state = layer.init(tl.signature(x))

    def operations(function, parameters):
        program = refnn.make_program(transform(lambda p: function(p).sum()))(parameters)
        return [(equation.op.name, equation.params) for equation in program.equations]

    ours = operations(lambda w: layer.pure_fn(x, w, state, KEY)[0], weights)
    assert ours == operations(lambda p: modules.apply(p, None, x), modules.init(KEY, x))


def test_init_under_jit_keeps_real_weights():
    def make():
        return tl.Serial(tl.Dense(2), tl.Residual(tl.Dense(2)))

    shape, layer = tl.ShapeDtype((1, 3)), make()
    refnn.jit(lambda key: layer.init(shape, key))(KEY)
    assert tl.to_list(layer.weights) == tl.to_list(make().init(shape, KEY)[0])
    assert layer.rng.tolist() == KEY.tolist()


def test_a_copy_has_its_own_weights_and_keeps_its_sharing():
    shared = tl.Dense(1, use_bias=False)
    layer = tl.Serial(shared, shared)
    layer.init(tl.ShapeDtype((1,)))
    twin = copy.deepcopy(layer)
    twin.sublayers[1].weights = jnp.array([[3.0]])
    assert twin(jnp.ones(1)).tolist() == [9]
    assert layer(jnp.ones(1)).tolist() != [9]


def test_a_reversible_series_has_second_derivatives_and_takes_integers():
    def total(x):
        cube = tl.ReversibleHalfResidual(tl.Fn("Power", lambda x, n: x**n))
        return tl.ReversibleSerial(cube, cube)((0.0, x, 3))[0]

    assert float(refnn.grad(refnn.grad(total))(2.0)) == 24


def test_a_reversible_series_leaves_no_activation_to_the_garbage_collector():
    layer, xs = tl.ReversibleSerial(tl.ReversibleHalfResidual(tl.Dense(3))), (jnp.ones(3),) * 2
    weights, state = layer.init(tl.signature(xs), KEY)
    gradient = refnn.grad(lambda w: layer.pure_fn(xs, w, state, KEY)[0][0].sum())
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gradient(weights)
        gc.collect()
        assert not [x for x in gc.garbage if isinstance(x, refnn.Array)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def message(call):
    with pytest.raises(tl.LayerError) as caught:
        call()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    return re.sub(rf"{re.escape(__file__)}:\d+", "HERE", str(caught.value))


def test_underflow_names_the_sublayer_and_shows_the_stack():
    layer = tl.Serial(tl.Serial(tl.Add(), tl.Multiply(), name="Inner"))
    assert message(lambda: layer((jnp.ones(2), jnp.arange(2)))).splitlines() == [
        "Serial_in3 failed in forward. ValueError: Serial has n_in=3, but the stack holds 2. That "
        "leaves 1 for Multiply_in2, made at HERE. Pass several inputs as a tuple, and see to it "
        "that earlier layers leave enough.",
        "  Serial_in3, made at HERE, on the stack (float32[2], int32[2])",
    ]


def test_a_misfit_shows_both_shapes_and_the_way_to_the_layer():
    layer = tl.Serial(tl.Relu(), tl.Serial(tl.Dense(3), name="Inner"))
    first, ((w, b),) = layer.init(tl.ShapeDtype((2,)))[0]
    assert message(lambda: setattr(layer, "weights", (first, ((b, w),)))).splitlines() == [
        "Dense_3 failed in setting its weights. The weights of Dense_3 must be like what `init` "
        "makes, shapes (2, 3) at 0 and (3,) at 1, but it was given shapes (3,) at 0 and (2, 3) at "
        "1. Keep the order and the structure that `init` returns.",
        "  Serial, made at HERE",
        "    Inner, made at HERE",
        "      Dense_3, made at HERE",
    ]


def test_the_origin_of_a_subclass_is_where_it_was_called():
    class Broken(tl.Layer):
        def __init__(self):
            super().__init__()

    with pytest.raises(tl.LayerError) as caught:
        Broken()(1.0)
    assert caught.value.path[0].origin == f"{__file__}:{caught.tb.tb_lineno}"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tl.Serial(tl.Dense(2))(jnp.ones(2)), r"Dense_2 has no weights\. Call `init"),
        (lambda: tl.Serial(tl.Dense(2, use_bias=False))(jnp.ones(2)), "has no weights"),
        (lambda: tl.Serial(tl.Dup())(1.0, weights=()), "must be a tuple of 1"),
        (lambda: tl.AssertShape("aa", "Square!")(jnp.ones((2, 3))), "be 2 but is 3. Square!"),
        (lambda: tl.Cond(tl.Serial(), tl.Serial())((jnp.ones(2), 1.0)), "must give a scalar"),
        (lambda: tl.Add()((1, 2, 3)), "Put the layer in a Serial"),
    ],
)
def test_errors_give_the_repair(call, words):
    assert re.search(words, message(call))


def test_a_shape_is_no_signature():
    with pytest.raises(TypeError, match="ShapeDtype"):
        tl.Serial(tl.Dense(2)).init((4, 3))


def test_a_branch_of_weights_is_refused_with_a_hint():
    with pytest.raises(ValueError, match="takes no inputs.*Put it in a Serial"):
        tl.Branch(tl.Weights(lambda shape, key: jnp.ones(shape), (2,)), None)


def test_loading_needs_shapes_and_a_file_of_layers(tmp_path):
    layer, path = tl.Serial(tl.Dense(2)), tmp_path / "model"
    layer.init(tl.ShapeDtype((3,)))
    layer.save_to_file(path)
    assert "input_signature" in message(lambda: tl.Dense(2).init_from_file(path))
    refnn.checkpoint.save(path, {"linear": {"w": jnp.ones(2)}})
    with pytest.raises(ValueError, match="no file of `save_to_file`"):
        layer.init_from_file(path)


def test_weights_whose_copies_differ_are_restored_as_the_error_says(tmp_path):
    strategy, path = refnn.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"]), tmp_path / "model"
    old, new = tl.Dense(1), tl.Dense(1)
    for layer in (old, new):
        with strategy.scope():
            layer.weights = refnn.variables.from_tree(layer.init(tl.ShapeDtype((1,)))[0])
    strategy.run(old.weights[1].assign, (strategy.split(jnp.array([1.0, 5.0])),))
    old.save_to_file(path)
    with pytest.raises(ValueError, match=r"copies differ.*Checkpoint\(flat_weights="):
        new.init_from_file(path)
    refnn.checkpoint.Checkpoint(flat_weights=refnn.tree.leaves(new.weights)).restore(path)
    assert [b.tolist() for b in strategy.local_results(new.weights[1])] == [[1], [5]]


def test_a_layer_copied_while_tracing_stays_within_the_trace():
    def f(x):
        layer = tl.Dense(2)
        layer.init(tl.signature(x), refnn.random.PRNGKey(0))
        return copy.deepcopy(layer)(x)

    x = jnp.ones((1, 3))
    np.testing.assert_array_equal(refnn.jit(f)(x), f(x))


def test_the_machine_runs_alone():
    def scale(factor):
        """Its state counts its calls."""
        return machine.Layer(
            1,
            1,
            lambda shapes: (jnp.float32(factor), jnp.int32(0), shapes),
            lambda weights, state, key, stack: ((weights * stack[0],), state + 1),
        )

    minus = machine.function(lambda xs: (xs[0] - xs[1],), 2, 1)
    net = machine.serial(machine.branch(scale(5), loops.chunk(scale(2), 2)), minus)
    weights, state, (shape,) = net.init((refnn.ShapeDtypeStruct((4,), "float32"),))
    (y,), state = net.apply(weights, state, None, (jnp.arange(4.0),))
    assert (net.n_in, net.n_out, shape.shape) == (1, 1, (4,))
    assert (y.tolist(), tl.to_list(refnn.tree.leaves(state))) == ([0, 3, 6, 9], [1, 2])


def test_a_subclass_of_a_combinator_may_add_to_its_forward():
    class Doubled(tl.Serial):
        def forward(self, inputs):
            return jnp.tile(super().forward(inputs), 2)

    inner, last = tl.Dense(1, use_bias=False), tl.Dense(1, use_bias=False)
    layer = tl.Serial(Doubled(inner), last)
    weights, state = layer.init(tl.ShapeDtype((1,)))
    weights = refnn.tree.map(jnp.ones_like, weights)
    gradient = refnn.grad(lambda w: layer.pure_fn(jnp.array([3.0]), w, state, KEY)[0][0])(weights)
    assert tl.to_list(gradient) == [[[[6]]], [[3], [3]]]


def test_a_function_that_reads_another_layers_weights_gets_those_of_the_call():
    first = tl.Dense(1, use_bias=False)
    layer = tl.Serial(first, tl.Fn("Tied", lambda x: x @ first.weights))
    _, state = layer.init(tl.ShapeDtype((1,)))
    slope = refnn.grad(lambda w: layer.pure_fn(jnp.ones(1), (w, ()), state, KEY)[0][0])
    assert slope(jnp.array([[3.0]])).tolist() == [[6]]


def test_a_stateful_wrapper_stands_in_a_reversible_layer_under_jit():
    class Plain(tl.ReversibleHalfResidual):
        has_backward = False

    def gradient(half):
        layer, xs = half(tl.GRU(2)), tuple(refnn.random.normal(KEY, (2, 1, 3, 2)))
        weights, state = layer.init(tl.signature(xs), KEY)
        total = refnn.jit(lambda w: layer.pure_fn(xs, w, state, KEY)[0][0].sum())
        return np.concatenate([g.ravel() for g in refnn.tree.leaves(refnn.grad(total)(weights))])

    np.testing.assert_allclose(gradient(tl.ReversibleHalfResidual), gradient(Plain), atol=1e-6)


class Counter(tl.Layer):
    """Appends its count to the input, as a decimal digit."""

    def init_weights_and_state(self, input_signature):
        self.state = jnp.float32(0)

    def forward(self, x):
        self.state = self.state + 1
        return 10 * x + self.state


class InTurn(tl.Layer):
    def __init__(self, *layers):
        super().__init__()
        self._sublayers = layers

    def init_weights_and_state(self, input_signature):
        for layer in self.sublayers:
            layer.init(input_signature, use_cache=True)

    def forward(self, x):
        states = list(self.state)
        for i, layer in enumerate(self.sublayers):
            x, states[i] = layer.pure_fn(x, self.weights[i], states[i], self.rng, use_cache=True)
        self.state = states
        return x


class Holder(tl.Layer):
    """Holds a layer without listing it."""

    def __init__(self, layer, run, initializes=True):
        super().__init__()
        self._parts, self._how = {"layers": [layer]}, (run, initializes)

    def init_weights_and_state(self, input_signature):
        if self._how[1]:
            layer = self._parts["layers"][0]
            self.weights = layer.init(input_signature)[0]
            layer.output_signature(input_signature)

    def forward(self, x):
        return self._how[0](self._parts["layers"][0], self.weights, x)


def as_it_is(layer, weights, x):
    return layer(x)


def assigned(layer, weights, x):
    layer.weights = weights
    return layer(x)


@pytest.mark.parametrize("wrap", [lambda x: x, tl.Serial, tl.Accelerate])
@pytest.mark.parametrize(
    "run", [as_it_is, lambda layer, _, x: layer.pure_fn(x, layer.weights, layer.state, KEY)[0]]
)
def test_an_unlisted_layer_is_not_left_untrained(wrap, run):
    holder = Holder(wrap(tl.Dense(2)), run)
    holder.init(tl.ShapeDtype((3,)))
    for layer in holder, copy.deepcopy(holder):
        with pytest.raises(tl.LayerError, match="Dense_2 would never be trained.*_sublayers"):
            layer(jnp.ones(3))


@pytest.mark.parametrize("run", [assigned, lambda layer, weights, x: layer(x, weights)])
def test_an_unlisted_layer_may_be_given_its_weights(run):
    layer, x = tl.Serial(Holder(tl.Dense(1, use_bias=False), run)), jnp.array([2.0, 3.0])
    weights, state = layer.init(tl.signature(x))
    (gradient,) = refnn.grad(lambda w: layer.pure_fn(x, w, state, KEY)[0].sum())(weights)
    assert gradient.tolist() == [[2.0], [3.0]]


def test_a_layer_that_came_initialized_is_frozen():
    frozen, x = tl.Dense(1), jnp.ones(2)
    frozen.init(tl.signature(x))
    holder = Holder(frozen, as_it_is, initializes=False)
    assert holder.init(tl.signature(x))[0] == ()
    assert holder(x) == frozen(x)


def test_everyday_names_are_free_for_a_layers_attributes():
    """A user's attributes must be private, so they share a namespace with those of `Layer`."""
    words = "apply call combine depth entries get init initialize key label parts run seed set"

    class Scale(tl.Layer):
        def __init__(self, names):
            super().__init__()
            for name in names:
                setattr(self, f"_{name}", None)

        def init_weights_and_state(self, input_signature):
            self.weights = refnn.random.uniform(self.rng)

        def forward(self, x):
            return self.weights * x

    def output(names):
        random.seed(0)
        layer = tl.Serial(Scale(names))
        layer.init(tl.ShapeDtype(()))
        return layer(2.0)

    assert output(words.split()) == output([])


def test_a_list_is_no_sublayer():
    with pytest.raises(ValueError, match="(?s)InTurn takes layers.*with `Serial`"):
        InTurn(tl.Dense(1), [tl.Dense(1), tl.Relu()])


def test_a_combinator_is_told_where_a_weight_of_its_own_goes():
    layer = InTurn(tl.Relu())
    with pytest.raises(ValueError, match="tuple of 1.*may be a `Weights`"):
        layer.weights = *layer.weights, jnp.zeros(())


class OwnForward(tl.Serial):
    def forward(self, inputs):
        return super().forward(inputs)


def reversibly(*layers):
    zero = tl.Fn("Zero", lambda: 0.0)
    return tl.Serial(zero, tl.ReversibleHalfResidual(*layers), tl.Select([0], n_in=2))


@pytest.mark.parametrize("combinator", [tl.Serial, InTurn, OwnForward, reversibly])
def test_later_uses_change_no_state_in_any_combinator(combinator):
    shared = Counter()
    wrapped = tl.Serial(shared, shared)
    layer = tl.Serial(shared, combinator(wrapped, shared, wrapped))
    layer.init(tl.ShapeDtype(()))
    assert (layer(0.0).item(), shared.state.item()) == (122222, 1)


def test_a_pickle_keeps_weights_keys_and_sharing():
    shared, x = tl.Dense(2), jnp.ones((3, 2))
    layer = tl.Serial(shared, tl.Dropout(0.5), tl.Chunk(shared, 1))
    layer.init(tl.signature(x), KEY)
    twin, its_shared = pickle.loads(pickle.dumps((layer, shared)))
    assert twin.sublayers[0] is its_shared is not shared
    assert twin(x).tolist() == layer(x).tolist()
    its_shared.weights = refnn.tree.map(jnp.zeros_like, shared.weights)
    assert not refnn.jit(twin)(x).any()
    assert layer(x).any()


def test_a_hundred_residuals_nest(tmp_path):
    program = """
import copy, pickle, sys
import refnn
from refnn import numpy as jnp, stack as tl

x, key = jnp.ones(1), refnn.random.PRNGKey(0)
if sys.argv[1] == "load":
    with open(sys.argv[2], "rb") as file:
        sys.exit(pickle.load(file)(x).tolist() != [101])
layer = tl.Serial()
for _ in range(100):
    layer = tl.Residual(tl.Dense(1, use_bias=False), layer)
weights, state = layer.init(tl.signature(x), key)
layer.weights = weights = refnn.tree.map(jnp.ones_like, weights)
gradient = refnn.grad(lambda weights: layer.pure_fn(x, weights, state, key)[0][0])
for run in gradient, refnn.jit(gradient), refnn.jit(gradient):
    assert [g.item() for g in refnn.tree.leaves(run(weights))] == list(range(100, 0, -1))
jitted = refnn.jit(layer)
for run in layer, jitted, jitted, copy.deepcopy(layer):
    assert run(x).tolist() == [101]
assert repr(layer).count("Dense_1") == refnn.explain(layer)(x).count("Dense_1") == 100
with open(sys.argv[2], "wb") as file:
    pickle.dump(layer, file)
"""
    for step in ("save", "load"):  # each in a new process, which has the default recursion limit
        command = [sys.executable, "-c", program, step, str(tmp_path / "layer")]
        subprocess.run(command, check=True, timeout=300)


@pytest.mark.parametrize("wrap", [tl.Serial, tl.Residual, lambda x: tl.Chunk(x, 1)])
def test_nesting_past_the_limit_is_refused_at_once(wrap):
    layer, limit = tl.Serial(), sys.getrecursionlimit()
    try:
        with pytest.raises(ValueError, match="nested 600 deep.*side by side"):
            for _ in range(nesting.MAX_DEPTH):
                layer = wrap(layer)
    finally:
        sys.setrecursionlimit(limit)


HOSTILE = "a\x1b[2J\nb\u202e"


@pytest.mark.parametrize(
    "call",
    [
        lambda: tl.Serial(tl.Fn(HOSTILE, lambda x: None), name=HOSTILE)(1.0),
        lambda: tl.Fn(HOSTILE, lambda x, y: x)(1.0),
        lambda: tl.Fn(HOSTILE, lambda x: (x, x))(1.0),
        lambda: tl.Serial(abs, name=HOSTILE),
        lambda: tl.Parallel(tl.Fn(HOSTILE, lambda: 1), None),
        lambda: tl.Scan(tl.Fn(HOSTILE, lambda x: x)),
        lambda: tl.Cond(tl.Fn(HOSTILE, lambda x: x, 2), tl.Serial()),
        lambda: tl.SerialWithSideOutputs([tl.Fn(HOSTILE, lambda x: x)], 2),
        lambda: tl.ReversibleSerial(tl.Fn(HOSTILE, lambda x: x)),
        lambda: tl.ReversibleSelect([0], 2, HOSTILE),
        lambda: setattr(tl.Serial(tl.Dup(), name=HOSTILE), "weights", ()),
        lambda: setattr(tl.Dup(), HOSTILE, ()),
    ],
)
def test_errors_spell_out_control_codes_in_names(call):
    with pytest.raises((tl.LayerError, ValueError)) as caught:
        call()
    assert repr(HOSTILE)[1:-1] in str(caught.value)
    assert str(caught.value).replace("\n", "").isprintable()


def test_printing_spells_out_control_codes_in_names(capsys):
    named, shown = tl.Fn(HOSTILE, lambda x: x), repr(HOSTILE)[1:-1]
    layer = tl.Branch(named, [named], name=HOSTILE)
    assert repr(layer) == f"{shown}_out2[\n  {shown}\n  [{shown}]\n]"
    assert layer.name == HOSTILE
    tl.PrintShape(msg=HOSTILE)(1.0)
    assert capsys.readouterr().out == f"PrintShape: {shown}: [()[float32]]\n"
