"""Cases for spec/interceptors.md."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


def noting(notes, label=None):
    """A creator, getter or setter that notes `label`, or else its context, and changes nothing."""

    def hook(next_hook, *args):
        notes.append(label or args[-1])
        return next_hook(*args[:-1])

    return hook


def times(factor):
    return lambda next_hook, value, context: next_hook(value * factor)


def then(finish):
    """A method interceptor that applies `finish` to what `__call__` returns."""

    def interceptor(next_f, args, kwargs, context):
        out = next_f(*args, **kwargs)
        return finish(out) if context.method_name == "__call__" else out

    return interceptor


@clause("GET-1")
def test_creators_decide_what_is_stored(hk, jnp):
    notes = []

    def creator(next_creator, shape, dtype, init, context):
        return next_creator(shape, jnp.int32, jnp.ones) * 3

    with hk.new_context() as context, hk.custom_creator(noting(notes)), hk.custom_creator(creator):
        hk.get_parameter("w", [], init=jnp.zeros)
        hk.get_parameter("w", [], init=jnp.zeros)
    assert_identical(context.collect_params()["~"]["w"], np.int32(3))
    assert len(notes) == 1


@clause("GET-1")
def test_a_creator_needs_no_initializer(hk, jnp):
    with hk.new_context(), hk.custom_creator(lambda _, shape, *rest: jnp.ones(shape)):
        assert hk.get_parameter("w", []) == 1


@clause("GET-2")
def test_outermost_hook_runs_first(hk, jnp):
    order = []
    with hk.new_context():
        with hk.custom_getter(noting(order, "gA")), hk.custom_creator(noting(order, "cA")):
            with hk.custom_getter(noting(order, "gB")), hk.custom_creator(noting(order, "cB")):
                hk.get_parameter("w", [], init=jnp.ones)
        with hk.custom_setter(noting(order, "sA")), hk.custom_setter(noting(order, "sB")):
            hk.set_state("s", 1)
    assert order == ["cA", "cB", "gA", "gB", "sA", "sB"]


@clause("GET-3")
def test_getters_change_reads_only(hk, jax, jnp):
    def f():
        with hk.custom_getter(times(10)):
            reads = [hk.get_parameter("w", [], init=jnp.ones) for _ in range(2)]
        assert reads == [10, 10]
        return sum(reads) + hk.get_parameter("w", [])

    model = hk.transform(f)
    params = model.init(None)
    assert params == {"~": {"w": 1}}
    assert jax.grad(model.apply)(params, None) == {"~": {"w": 21}}


@clause("GET-3", "GET-5")
def test_a_getter_on_state_sets_the_dtype_of_batch_norm(hk, jnp):
    def f(x, is_training):
        cast = lambda next_getter, value, context: next_getter(value.astype(x.dtype))
        with hk.custom_getter(cast, state=True):
            return hk.BatchNorm(True, True, 0.9)(x, is_training)

    model, x = hk.transform_with_state(f), jnp.asarray([[1.0], [3.0]])
    params, state = model.init(None, x, True)
    y, state = model.apply(params, state, None, x.astype(jnp.bfloat16), False)
    assert y.dtype == jnp.bfloat16
    assert state["batch_norm/~/mean_ema"]["average"].dtype == jnp.float32


@clause("GET-4")
def test_shapes_are_checked_after_getters(hk, jnp):
    flat = lambda next_creator, shape, dtype, init, context: next_creator([6], dtype, init)
    restore = lambda next_getter, value, context: value.reshape(context.original_shape)
    with hk.new_context() as context:
        with hk.custom_creator(flat), hk.custom_getter(restore):
            assert hk.get_parameter("w", [2, 3], init=jnp.ones).shape == (2, 3)
        with hk.custom_getter(lambda _, value, context: value[None]), pytest.raises(ValueError):
            hk.get_parameter("w", [6])
    assert context.collect_params()["~"]["w"].shape == (6,)


@clause("GET-3", "GET-5")
def test_a_getter_sees_state_that_is_there_already(hk, jnp):
    with hk.new_context(state={"~": {"s": jnp.ones([])}}), hk.custom_getter(times(2), state=True):
        assert [hk.get_state("s"), hk.get_state("s")] == [2, 2]


@clause("GET-5")
@pytest.mark.parametrize("kind", ["custom_creator", "custom_getter"])
@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, ["p"]),
        ({"state": True}, ["p", "s"]),
        ({"params": False, "state": True}, ["s"]),
        ({"params": False}, []),
    ],
    ids=["default", "both", "state", "neither"],
)
def test_parameters_state_or_both(hk, jnp, kind, options, seen):
    notes = []
    with hk.new_context(), getattr(hk, kind)(noting(notes), **options):
        hk.get_parameter("p", [], init=jnp.ones)
        hk.get_state("s", [], init=jnp.ones)
        hk.set_state("written", 1)
    assert [context.name for context in notes] == seen


@clause("GET-6")
def test_setters_decide_what_is_written(hk, jnp):
    with hk.new_context() as context, hk.custom_setter(times(10)):
        hk.set_state("s", hk.get_state("s", [], init=jnp.ones) + 1)
    assert context.collect_initial_state() == {"~": {"s": 1}}
    assert context.collect_state() == {"~": {"s": 20}}


@clause("GET-7")
def test_getter_context(hk, jnp):
    notes = []
    meddle = lambda next_creator, shape, *rest: next_creator((2,), jnp.int32, jnp.zeros)

    @hk.to_module
    def m():
        hk.get_parameter("x/y", (2,), jnp.float16, jnp.zeros)

    with hk.new_context(), hk.custom_creator(meddle), hk.custom_creator(noting(notes)):
        with hk.custom_getter(noting(notes)):
            hk.get_parameter("w", [2], init=jnp.ones)
            module = m()
            module()
    top = hk.GetterContext("~/w", None, jnp.float32, [2], jnp.ones, None)
    inner = hk.GetterContext("m/x/y", module, jnp.float16, (2,), jnp.zeros, None)
    assert notes == [top, top, inner, inner]
    assert [(note.module_name, note.name) for note in notes[1:3]] == [("~", "w"), ("m/x", "y")]


@clause("GET-8")
def test_setter_context(hk, jnp):
    notes = []
    with hk.new_context(), hk.custom_setter(noting(notes)):
        hk.set_state("s", {"a": jnp.ones(2), "b": 1})
    dtypes, shapes = {"a": jnp.float32, "b": None}, {"a": (2,), "b": None}
    assert notes == [hk.SetterContext("~/s", None, dtypes, shapes, None)]
    assert (notes[0].module_name, notes[0].name) == ("~", "s")


@clause("GET-9")
@pytest.mark.parametrize("params", [None, {}], ids=["initializing", "frozen"])
def test_do_not_store_from_a_creator(hk, jnp, params):
    notes = []

    def rebuild(next_getter, value, context):
        assert value is hk.DO_NOT_STORE
        return context.original_init(context.original_shape, context.original_dtype)

    with hk.new_context(params=params) as context, hk.custom_creator(noting(notes)):
        with hk.custom_creator(lambda *_: hk.DO_NOT_STORE, state=True):
            with hk.custom_getter(rebuild, state=True):
                assert hk.get_parameter("w", [], init=jnp.ones) == 1
                assert hk.get_parameter("w", [], init=jnp.zeros) == 0
                assert hk.get_state("s", [], init=jnp.ones) == 1
            with pytest.raises(ValueError):
                hk.get_parameter("w", [], init=jnp.ones)
    assert len(notes) == 3
    assert context.collect_params() == {}
    assert not any(context.collect_state().values())


@clause("GET-10")
def test_do_not_store_from_a_setter(hk):
    with hk.new_context(state={"~": {"old": 1}}) as context:
        with hk.custom_setter(lambda *_: hk.DO_NOT_STORE):
            hk.set_state("old", 2)
            hk.set_state("new", 2)
    assert context.collect_state() == {"~": {"old": 1}}


@clause("GET-11")
def test_no_empty_bundles(hk, jnp):
    with hk.new_context() as context, hk.custom_creator(lambda *_: hk.DO_NOT_STORE, state=True):
        hk.get_state("s", [], init=jnp.ones)
    assert context.collect_state() == context.collect_initial_state() == {}


@clause("GET-12")
def test_next_may_be_called_twice(hk, jnp):
    twice = lambda next_getter, value, context: next_getter(value) + next_getter(value)
    with hk.new_context(), hk.custom_getter(twice), hk.custom_getter(times(10)):
        assert hk.get_parameter("w", [], init=jnp.ones) == 20


@clause("GET-13")
def test_the_outer_hook_holds_after_an_inner_block(hk, jnp):
    read = lambda: hk.get_parameter("w", [], init=jnp.ones)
    with hk.new_context():
        with hk.custom_getter(times(2)):
            with hk.custom_getter(times(3)):
                assert read() == 6
            assert read() == 2
        assert read() == 1


@clause("GET-13")
def test_a_hook_holds_only_inside_its_block(hk, jnp):
    read = lambda: hk.get_parameter("w", [], init=jnp.ones)
    with hk.new_context():
        hook = hk.custom_getter(times(10))
        before = read()
        with hook:
            inside = read()
        assert [before, inside, read()] == [1, 10, 1]


@clause("GET-14")
def test_hooks_reach_into_nested_transforms(hk, jnp):
    inner = hk.transform(lambda: hk.get_parameter("w", [], init=jnp.ones))
    with hk.new_context(), hk.custom_getter(times(10)), hk.custom_creator(lambda *_: jnp.array(2)):
        assert inner.apply(inner.init(None), None) == 20


@clause("GET-15")
def test_method_interceptors(hk):
    @hk.to_module
    def negate(x):
        return -x

    def replace_argument(next_f, args, kwargs, context):
        assert (args, kwargs, hk.current_name()) == ((), {"x": 1}, "negate")
        return next_f(5)

    with hk.intercept_methods(then(lambda y: y + 1)), hk.intercept_methods(then(lambda y: y * y)):
        with hk.new_context():
            module = negate()
            assert module(7) == 50
    with hk.new_context():
        with hk.intercept_methods(replace_argument):
            assert module(x=1) == -5
        with hk.intercept_methods(lambda *_: "skipped"):
            assert module("can't be negated") == "skipped"
        assert module(7) == -7


@clause("GET-16", "GET-17")
def test_which_calls_are_intercepted(hk):
    class Base(hk.Module):
        def __init__(self):
            super().__init__()

        def __call__(self):
            return self.size, self.hidden(), self._moved()

        @property
        def size(self):
            return 1

        @hk.transparent
        def hidden(self):
            return 2

        @hk.name_like("__call__")
        def _moved(self):
            return 3

    class Child(Base):
        def __call__(self):
            return super().__call__()

    def interceptor(next_f, args, kwargs, context):
        calls.append((context.orig_class, context.method_name, hasattr(context.module, "name")))
        return next_f(*args, **kwargs)

    calls = []
    with hk.new_context(), hk.intercept_methods(interceptor):
        assert Child()() == (1, 2, 3)
    assert calls == [
        (Child, "__init__", False),
        (Child, "__call__", True),
        (Base, "__call__", True),
        (Base, "size", True),
        (Base, "_moved", True),
    ]


@clause("GET-17")
def test_orig_method_skips_the_rest(hk):
    def shortcut(next_f, args, kwargs, context):
        assert context.module is module
        return context.orig_method(*args, **kwargs)

    with hk.new_context():
        module = hk.to_module(hk.current_name)(name="m")
        with hk.intercept_methods(shortcut), hk.intercept_methods(then(str.upper)):
            assert module() == "m"


@clause("GET-18")
def test_hooks_and_jit(hk, jax, jnp):
    @hk.to_module
    def identity(x):
        return x

    apply, x = jax.jit(hk.transform(lambda x: identity()(x)).apply), jnp.ones([])
    before = apply({}, None, x)
    with hk.intercept_methods(then(lambda y: y + 1)):
        inside = apply({}, None, x)
    assert [before, inside, apply({}, None, x)] == [1, 2, 1]
