"""Cases for spec/lifting.md."""

import pytest

from refnn.conformance.clauses import clause


def plain(jax, values):
    return jax.tree.map(lambda x: x.tolist(), values)


@pytest.fixture
def scale(hk, jnp):
    """A module that multiplies by its parameter, which starts as `start`."""

    class Scale(hk.Module):
        def __call__(self, x, start=2.0):
            return x * hk.get_parameter("w", [], init=lambda *_: jnp.asarray(start, jnp.float32))

    return Scale


@pytest.fixture
def inner(hk, scale):
    return hk.transform(lambda x, start=2.0: scale()(x, start))


@pytest.fixture
def counter(hk, jnp):
    def count(step):
        hk.set_state("n", hk.get_state("n", [], init=jnp.zeros) + step)

    return hk.transform_with_state(count)


class Numbered:
    """Files layer `i` of "block_0" as "block_i"."""

    def stacked_to_flat(self, stacked_module_name, scan_idx):
        return f"block_{scan_idx}"

    def flat_to_stacked(self, unstacked_module_name):
        stem, _, number = unstacked_module_name.partition("_")
        return ("block_0", int(number)) if stem == "block" else None


@clause("LIFT-1")
def test_an_inner_init_is_private(hk, inner):
    assert hk.transform(lambda: inner.init(None, 1.0)).init(None) == {}


@clause("LIFT-2")
def test_lifted_paths(hk, jnp, inner):
    bare = hk.transform(lambda: hk.get_parameter("b", [], init=jnp.ones))
    with hk.new_context() as context:
        hk.lift(inner.init)(None, 1.0)
        hk.lift(inner.init)(None, 1.0)
        hk.lift(inner.init, name="mine")(None, 1.0)
        with hk.name_scope("outer"):
            hk.lift(bare.init)(None)
    paths = ["lifted/scale", "lifted_1/scale", "mine/scale", "outer/lifted/~"]
    assert list(context.collect_params()) == paths
    for lift in [hk.lift, hk.lift_with_state, hk.transparent_lift, hk.transparent_lift_with_state]:
        with pytest.raises(ValueError):
            lift(inner.init)


@clause("LIFT-3")
def test_the_lifted_function(hk, jax, scale, inner):
    runs, seen = [], []

    def init(*args):
        runs.append(args)
        return inner.init(*args)

    def outer(x):
        seen.append(hk.lift(init)(None, x))
        return scale(name="lifted_too")(inner.apply(seen[-1], None, x), 5.0)

    model = hk.transform(outer)
    params = model.init(None, 3.0)
    assert float(model.apply(params, None, 3.0)) == 30
    assert (len(runs), plain(jax, seen)) == (1, [{"scale": {"w": 2}}] * 2)
    grads = jax.grad(model.apply)(params, None, 3.0)
    assert plain(jax, grads) == {"lifted/scale": {"w": 15}, "lifted_too": {"w": 6}}


@clause("LIFT-4")
def test_lifting_twice(hk, jax, jnp, inner):
    with hk.new_context() as context:
        once, often = hk.lift(inner.init, name="a"), hk.lift(inner.init, name="b", allow_reuse=True)
        once(None, 1.0, 3.0)
        with pytest.raises(ValueError):
            once(None, 1.0, 4.0)
        often(None, 1.0, 3.0)
        often(None, 1.0, 4.0)
        looped = hk.lift(inner.init, name="c", allow_reuse=True)
        hk.map(lambda start: looped(None, 1.0, start), jnp.arange(7.0, 10.0))
    params = plain(jax, context.collect_params())
    assert params == {"a/scale": {"w": 3}, "b/scale": {"w": 4}, "c/scale": {"w": 7}}


@clause("LIFT-5")
def test_transparent_lifting(hk, scale, inner):
    with hk.new_context() as context, hk.name_scope("outer"):
        hk.transparent_lift(inner.init)(None, 1.0, 3.0)
        assert float(scale(name="other")(1.0)) == 2
    assert list(context.collect_params()) == ["outer/scale", "outer/other"]
    with hk.new_context():
        hk.transparent_lift(inner.init, allow_reuse=True)(None, 1.0, 3.0)
        assert float(scale()(1.0)) == 3
    with hk.new_context():
        outside = scale()
        outside(1.0)
        with pytest.raises(ValueError):
            hk.transparent_lift(inner.init)(None, 1.0)
    with hk.new_context():
        outside = scale()
        with pytest.raises(ValueError):
            hk.transparent_lift(hk.transform(lambda: outside(1.0)).init)(None)


@clause("LIFT-5")
@pytest.mark.parametrize("user", ["later module", "earlier module", "get_state", "set_state"])
def test_a_transparent_lift_shares_nothing_unasked(hk, scale, inner, counter, user):
    with hk.new_context():
        earlier = scale() if user == "earlier module" else None
        hk.transparent_lift(inner.init)(None, 1.0)
        lifted, updater = hk.transparent_lift_with_state(counter.init)
        updater.update(lifted(None, 1)[1])
        uses = {
            "later module": lambda: scale()(1.0),
            "earlier module": lambda: earlier(1.0),
            "get_state": lambda: hk.get_state("n"),
            "set_state": lambda: hk.set_state("n", 5.0),
        }
        with pytest.raises(ValueError):
            uses[user]()


@clause("LIFT-6")
@pytest.mark.parametrize(
    ("lift", "path"), [("lift_with_state", "lifted/~"), ("transparent_lift_with_state", "~")]
)
def test_lifting_state(hk, jax, counter, lift, path):
    def outer(keep):
        lifted, updater = getattr(hk, lift)(counter.init)
        _, state = counter.apply(*lifted(None, 1), None, 1)
        return updater.update(state) if keep else updater.ignore_update()

    model = hk.transform_with_state(outer)
    params, state = model.init(None, True)
    for keep, n in [(True, 1), (False, 1), (True, 2)]:
        _, state = model.apply(params, state, None, keep)
        assert plain(jax, state) == {path: {"n": n}}
    with hk.new_context(), pytest.raises(ValueError):
        hk.lift(counter.init)(None, 1)


@clause("LIFT-7")
def test_an_updater_is_used_once(hk, counter):
    with hk.new_context():
        _, updater = hk.lift_with_state(counter.init)
        with pytest.raises(ValueError):
            hk.transform(lambda: updater.ignore_update()).init(None)
        updater.update({})
        with pytest.raises(ValueError):
            updater.ignore_update()
    with pytest.raises(ValueError), hk.new_context():
        hk.lift_with_state(counter.init)
    with pytest.raises(KeyError), hk.new_context():
        hk.lift_with_state(counter.init)
        raise KeyError("which the unused updater must not hide")


@clause("LIFT-8")
def test_state_goes_back_where_it_came_from(hk, jax, jnp, counter):
    with hk.new_context() as context:
        for step in [1, 10]:
            lifted, updater = hk.lift_with_state(counter.init)
            updater.update(counter.apply(*lifted(None, step), None, step)[1])
    assert plain(jax, context.collect_state()) == {"lifted/~": {"n": 1}, "lifted_1/~": {"n": 10}}


@clause("LIFT-8")
def test_a_transparent_stack_updates_each_layer(hk, jax, jnp):
    def layer(x):
        with hk.name_scope("block_0"):
            hk.set_state("seen", x)
        return x + 1

    model = hk.transform_with_state(hk.layer_stack(2, transparency_map=Numbered())(layer))
    _, state = model.apply(*model.init(None, jnp.zeros(())), None, jnp.ones(()))
    assert plain(jax, state) == {"block_0": {"seen": 1}, "block_1": {"seen": 2}}


@clause("LIFT-9")
def test_hooks_are_told_the_prefix(hk, scale, inner):
    prefixes = []

    def getter(next_getter, value, context):
        prefixes.append(context.lifted_prefix_name)
        return next_getter(value)

    def middle():
        inner.apply(hk.lift(inner.init, name="b")(None, 1.0), None, 1.0)

    with hk.new_context(), hk.custom_getter(getter), hk.name_scope("outer"):
        hk.lift(hk.transform(middle).init, name="a")(None)
        hk.transparent_lift(inner.init)(None, 1.0)
        scale(name="own")(1.0)
    assert prefixes == ["outer/a/b/", None, "outer/", None]


@clause("LIFT-10")
def test_a_stack_of_layers(hk, jax, jnp, scale):
    def layer(x, depth):
        hk.set_state("seen", x)
        return scale()(x, depth), depth + 1

    model = hk.transform_with_state(hk.layer_stack(3)(layer))
    params, state = model.init(None, jnp.ones(()), 2)
    assert plain(jax, params) == {"__layer_stack_no_per_layer/scale": {"w": [2, 3, 4]}}
    out, state = model.apply(params, state, None, jnp.asarray(5.0), 0)
    assert plain(jax, out) == (120, 3)
    assert plain(jax, state) == {"__layer_stack_no_per_layer/~": {"seen": [5, 10, 30]}}
    grads = jax.grad(lambda p: model.apply(p, state, None, jnp.ones(()), 0)[0][0])(params)
    assert plain(jax, jax.tree.leaves(grads)) == [[12, 8, 6]]


@clause("LIFT-10")
def test_stacks_nest_and_refuse_what_cannot_repeat(hk, jnp, scale):
    tower = hk.layer_stack(2, name="a")(hk.layer_stack(3, name="b")(lambda x: scale()(x)))
    with hk.new_context() as context:
        assert float(tower(jnp.ones(()))) == 64
        assert context.collect_params()["a/b/scale"]["w"].shape == (2, 3)
    with pytest.raises(ValueError):
        hk.layer_stack(2)(lambda *xs: xs)
    with pytest.raises(TypeError), hk.new_context(rng=0):
        hk.layer_stack(2)(lambda x: hk.Linear(3)(x))(jnp.ones(2))


@clause("LIFT-11")
def test_the_keys_of_a_stack(hk, jax):
    def layer(x):
        return x, hk.get_parameter("key", [2], init=lambda *_: hk.next_rng_key())

    def first_of(key):
        return next(hk.PRNGSequence(key)).tolist()

    keys = hk.PRNGSequence(42)
    key, made = next(keys), []
    for _ in range(3):
        for_init, key, _ = jax.random.split(key, 3)
        made.append(first_of(for_init))
    with hk.new_context(rng=42):
        assert hk.layer_stack(3, True)(layer)(None)[1].tolist() == made

    drawn = [first_of(key) for key in jax.random.split(next(keys), 3)]
    with hk.new_context(params={}, rng=42):
        assert hk.layer_stack(3, True)(lambda x: (x, hk.next_rng_key()))(None)[1].tolist() == drawn
        assert hk.next_rng_key().tolist() == next(keys).tolist()


@clause("LIFT-12")
def test_inputs_and_outputs_for_each_layer(hk, jax, jnp):
    def layer(digits, digit, reverse=False):
        return 10 * digits + (-digit if reverse else digit), digits

    with hk.new_context():
        stack = hk.layer_stack(3, with_per_layer_inputs=True)(layer)
        assert plain(jax, stack(0, jnp.arange(1, 4))) == (123, [0, 1, 12])
        assert plain(jax, stack(0, jnp.arange(1, 4), reverse=True)) == (321, [32, 3, 0])
        told = hk.layer_stack(3, True, pass_reverse_to_layer_fn=True)(layer)
        assert int(told(0, jnp.arange(1, 4), reverse=True)[0]) == -321


@clause("LIFT-13")
def test_a_row_for_every_layer(hk, jnp):
    with hk.new_context(), pytest.raises(ValueError):
        hk.layer_stack(3, True)(lambda x, y: (x, y))(0, jnp.ones(2))


@clause("LIFT-13")
def test_a_context_outlives_a_stack_that_raises(hk, jnp):
    with hk.new_context():
        with pytest.raises(TypeError):
            hk.layer_stack(2)(lambda x: x[:1])(jnp.ones(2))
        assert float(hk.layer_stack(2)(lambda x: 3 * x)(1.0)) == 9


@clause("LIFT-14")
def test_a_transparent_stack(hk, jnp, scale):
    def model(paths):
        stack = hk.layer_stack(3, transparent=True, transparency_map=paths)
        return scale(name="head")(stack(lambda x: scale(name="block_0")(x) + 1)(jnp.ones(())))

    pure = hk.transform(model)
    paths = ["block_0", "block_1", "block_2", "head"]
    assert list(pure.init(None, Numbered())) == paths
    params = {path: {"w": jnp.asarray(w)} for path, w in zip(paths, [2.0, 3.0, 4.0, -1.0])}
    assert float(pure.apply(params, None, Numbered())) == -(((2 + 1) * 3 + 1) * 4 + 1)
    colliding = Numbered()
    colliding.stacked_to_flat = lambda name, i: name
    for bad in [None, colliding]:
        with pytest.raises(ValueError):
            pure.init(None, bad)


@clause("LIFT-15")
def test_several_functions_one_init(hk, jax, scale):
    def build():
        a, b = scale(), scale()
        return lambda x: b(a(x, 2.0), 3.0), {"first": a, "rest": [b, lambda x: a(b(x))]}

    model = hk.multi_transform(build)
    params = model.init(None, 1.0)
    assert plain(jax, params) == {"scale": {"w": 2}, "scale_1": {"w": 3}}
    outs = jax.tree.map(lambda apply: float(apply(params, None, 1.0)), model.apply)
    assert outs == {"first": 2, "rest": [3, 6]}
    keyless = hk.without_apply_rng(model)
    assert isinstance(keyless, hk.MultiTransformed)
    assert float(jax.jit(keyless.apply["first"])(params, x=5.0)) == 10


@clause("LIFT-15")
def test_several_functions_with_state(hk):
    def build():
        write = lambda n: hk.set_state("n", n)
        return write, (write, lambda: hk.get_state("n"))

    model = hk.without_apply_rng(hk.multi_transform_with_state(build))
    assert isinstance(model, hk.MultiTransformedWithState)
    params, state = model.init(None, 1)
    write, read = model.apply
    assert read(params, write(params, state, 7)[1]) == (7, {"~": {"n": 7}})
    stateless = hk.multi_transform(build)
    with pytest.raises(ValueError):
        stateless.init(None, 1)
    with pytest.raises(ValueError):
        stateless.apply[0]({}, None, 1)


@clause("LIFT-16")
def test_protocols(hk, scale):
    with hk.new_context():
        values = [scale(), hk.Module(), print]
        assert [isinstance(value, hk.ModuleProtocol) for value in values] == [True, True, False]
        assert [isinstance(value, hk.SupportsCall) for value in values] == [True, False, False]
    for protocol in [hk.ModuleProtocol, hk.SupportsCall]:
        with pytest.raises(TypeError):
            type("Concrete", (protocol,), {})


@clause("LIFT-17")
def test_the_first_state_of_a_stack(hk, jax, jnp):
    def layer(x):
        hk.set_state("n", hk.get_state("n", [], init=jnp.zeros) + 1)
        return x

    model = hk.transform_with_state(hk.layer_stack(2, name="stack")(layer))
    params, state = model.init(None, 0.0)
    assert plain(jax, state) == {"stack/~": {"n": [0, 0]}}
    assert plain(jax, model.apply(params, state, None, 0.0)[1]) == {"stack/~": {"n": [1, 1]}}
