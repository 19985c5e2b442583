"""Cases for spec/contexts.md."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical

FIRST_KEY, SECOND_KEY = [64467757, 2916123636], [1705926158, 899080142]  # from the seed 42


def in_a_context(hk):
    try:
        hk.current_name()
    except ValueError:
        return False
    return True


def times(factor):
    return lambda next_getter, value, context: next_getter(value * factor)


def busy(hk, jnp, x):
    """Has every kind of effect, and returns 2x."""
    hk.Module(name="m")
    hk.next_rng_key()
    hk.set_state("calls", hk.get_state("calls", [], init=jnp.zeros) + 1)
    return x * hk.get_parameter("w", [], init=lambda shape, dtype: jnp.full(shape, 2, dtype))


@clause("CTX-1")
def test_a_context_collects_what_is_made(hk, jnp):
    context = hk.new_context()
    with context as entered:
        assert entered is context
        assert context.collect_params() == context.collect_state() == {}
        assert context.collect_initial_state() == {}
        hk.get_parameter("w", [], init=jnp.ones)
        hk.set_state("s", 1)
        hk.set_state("s", 2)
    assert context.collect_params() == {"~": {"w": 1}}
    assert context.collect_initial_state() == {"~": {"s": 1}}
    assert context.collect_state() == {"~": {"s": 2}}
    assert type(context.collect_params()) is type(context.collect_state()["~"]) is dict


@clause("CTX-2")
def test_a_context_goes_on_where_it_left_off(hk, jnp):
    with hk.new_context(rng=42) as context:
        busy(hk, jnp, 1.0)
    with context:
        assert hk.get_parameter("w", []) == 2
        assert hk.get_state("calls") == 1
        assert hk.next_rng_key().tolist() == SECOND_KEY
        assert hk.Module(name="m").module_name == "m_1"


@clause("CTX-3")
def test_given_values_are_copied(hk, jnp):
    given = {"~": {"w": jnp.ones([])}}
    with hk.new_context(params=given, state=given):
        hk.set_state("w", 2)
        hk.set_state("new", 3)
        assert given == {"~": {"w": 1}}
        given["~"]["w"] = jnp.zeros([])
        assert hk.get_parameter("w", []) == 1
        assert hk.get_initial_state()["~"]["w"] == 1


@clause("CTX-4")
@pytest.mark.parametrize("params", [{}, {"~": {}}], ids=["empty", "empty bundle"])
def test_given_parameters_are_frozen(hk, jnp, params):
    with hk.new_context(state={}):
        assert hk.running_init()
    with hk.new_context(params=params):
        assert not hk.running_init()
        with pytest.raises(ValueError):
            hk.get_parameter("w", [], init=jnp.ones)


@clause("CTX-5")
def test_the_forms_of_rng(hk, jax):
    sequence = hk.PRNGSequence(42)
    for rng in [42, jax.random.PRNGKey(42), sequence.internal_state, sequence]:
        with hk.new_context(rng=rng):
            assert hk.next_rng_key().tolist() == FIRST_KEY
    assert next(sequence).tolist() == SECOND_KEY
    with pytest.raises(ValueError):
        hk.new_context(rng="42")


NEED_A_CONTEXT = {
    "get_parameter": ("w", []),
    "get_state": ("s",),
    "set_state": ("s", 1),
    "get_params": (),
    "get_initial_state": (),
    "get_current_state": (),
    "running_init": (),
    "current_name": (),
    "name_scope": ("s",),
    "next_rng_key": (),
    "next_rng_keys": (2,),
    "maybe_next_rng_key": (),
    "reserve_rng_keys": (2,),
    "with_rng": (0,),
    "maybe_get_rng_sequence_state": (),
    "replace_rng_sequence_state": (None,),
    "custom_creator": (print,),
    "custom_getter": (print,),
    "custom_setter": (print,),
}


@clause("CTX-6")
@pytest.mark.parametrize("name", NEED_A_CONTEXT)
def test_outside_a_context(hk, name):
    with pytest.raises(ValueError, match="must be used as part of an `hk.transform`"):
        getattr(hk, name)(*NEED_A_CONTEXT[name])


@clause("CTX-6")
def test_modules_outside_a_context(hk):
    with hk.new_context():
        module = hk.to_module(abs)()
    for attempt in [hk.Module, lambda: module(1)]:
        with pytest.raises(ValueError, match="hk.transform"):
            attempt()


@clause("CTX-7")
def test_contexts_nest(hk, jnp):
    with hk.new_context(rng=42) as outer, hk.name_scope("outer"):
        with hk.new_context(rng=0) as inner:
            assert hk.current_name() == "~"
            busy(hk, jnp, 1.0)
        assert hk.Module(name="m").module_name == "outer/m"
        assert hk.next_rng_key().tolist() == FIRST_KEY
    assert outer.collect_params() == outer.collect_state() == {}
    assert inner.collect_params() == {"~": {"w": 2}}


@clause("CTX-8")
def test_an_exception_leaves_nothing_open(hk, jnp):
    @hk.to_module
    def failing():
        with hk.name_scope("s"), hk.with_rng(0), hk.custom_getter(times(10)):
            with hk.config.context(module_auto_repr=False), hk.intercept_methods(lambda *_: None):
                with hk.new_context():
                    raise KeyError

    with pytest.raises(ZeroDivisionError), hk.new_context(rng=42):
        with pytest.raises(KeyError):
            failing()()
        assert hk.current_name() == "~"
        assert hk.next_rng_key().tolist() == FIRST_KEY
        assert hk.get_parameter("w", [], init=jnp.ones) == 1
        assert repr(hk.Module()) == "Module()"
        1 / 0
    assert not in_a_context(hk)


@clause("CTX-9")
def test_a_thread_starts_outside(hk, jnp):
    def look():
        return in_a_context(hk), model.apply({"~": {"w": jnp.ones([])}}, None)

    model = hk.transform(lambda: hk.get_parameter("w", []))
    with hk.new_context(), hk.custom_getter(times(10)), ThreadPoolExecutor(1) as pool:
        assert pool.submit(look).result() == (False, 1)


@clause("CTX-9")
def test_threads_in_one_context(hk, jnp):
    context, together = hk.new_context(), threading.Barrier(2, timeout=10)

    def work(name, factor):
        with context, hk.name_scope(name), hk.custom_getter(times(factor)):
            together.wait()
            seen = hk.current_name(), hk.get_parameter("w", [], init=jnp.ones)
            together.wait()
        return *seen, in_a_context(hk)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, "ab", [2, 3])) == [("a", 2, False), ("b", 3, False)]
    assert context.collect_params() == {"a": {"w": 1}, "b": {"w": 1}}


@clause("CTX-9")
def test_threads_that_make_one_entry_get_one_value(hk, jnp):
    context, together = hk.new_context(), threading.Barrier(2, timeout=10)

    def work(start):
        def init(shape, dtype):
            together.wait()  # Both have now found the entry missing.
            return jnp.full(shape, start, dtype)

        with context:
            return float(hk.get_parameter("w", [], init=init))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [2, 3])) == [float(context.collect_params()["~"]["w"])] * 2


@clause("CTX-10")
def test_tasks_in_one_context(hk, jnp):
    context = hk.new_context()

    async def work(name, factor):
        with context, hk.name_scope(name), hk.custom_getter(times(factor)):
            await asyncio.sleep(0)  # Both are now inside, and the first in is the first out.
            seen = hk.current_name(), hk.get_parameter("w", [], init=jnp.ones)
        return *seen, hk.current_name()

    async def both():
        with hk.new_context(), hk.name_scope("creator"), hk.custom_getter(times(10)):
            return await asyncio.gather(work("a", 2), work("b", 3))

    with ThreadPoolExecutor(1) as pool:  # so that a context which leaks spoils no other case
        seen = pool.submit(contextvars.copy_context().run, asyncio.run, both()).result()
    assert seen == [("a", 20, "creator"), ("b", 30, "creator")]


@clause("CTX-11")
def test_eval_shape_leaves_no_trace(hk, jnp):
    with hk.new_context(state={"outer": {"calls": jnp.zeros([])}}, rng=42), hk.name_scope("outer"):
        assert hk.eval_shape(lambda x: busy(hk, jnp, x), jnp.ones(3)).shape == (3,)
        assert hk.get_params() == {}
        assert hk.get_current_state() == {"outer": {"calls": 0}}
        assert hk.next_rng_key().tolist() == FIRST_KEY
        assert hk.Module(name="m").module_name == "outer/m"


@clause("CTX-12")
@pytest.mark.parametrize("remat", [False, True], ids=["grad", "grad of remat"])
def test_effects_under_grad_last(hk, jnp, remat):
    f = lambda x: busy(hk, jnp, x)
    with hk.new_context(rng=42) as context:
        assert hk.grad(hk.remat(f) if remat else f)(jnp.ones([])) == 2
        assert hk.next_rng_key().tolist() == SECOND_KEY
    assert context.collect_params() == {"~": {"w": 2}}
    assert context.collect_initial_state() == {"~": {"calls": 0}}
    assert context.collect_state() == {"~": {"calls": 1}}


@clause("CTX-12")
def test_remat_under_an_outer_gradient(hk, jax, jnp):
    def f(x):
        block = hk.remat(lambda x: busy(hk, jnp, x))
        return block(block(x)), hk.Module(name="m").module_name

    def loss(params):
        (y, name), new_state = model.apply(params, state, 0, jnp.ones([]))
        assert name == "m_2"
        return y, new_state

    model = hk.transform_with_state(f)
    params, state = model.init(0, jnp.ones([]))
    for wrap in [lambda f: f, jax.jit]:
        gradient, new_state = wrap(jax.grad(loss, has_aux=True))(params)
        assert gradient == {"~": {"w": 4}}  # of w * w at 2
        assert new_state == {"~": {"calls": 2}}


@clause("CTX-13")
def test_transformations_outside_a_context(hk, jnp):
    square, x = lambda x: x * x, jnp.full([], 3.0)
    assert hk.grad(hk.remat(square))(x) == 6
    assert hk.value_and_grad(square)(x) == (9, 6)
    assert hk.eval_shape(square, x).shape == ()


@clause("CTX-13")
def test_grad_uses_up_names(hk, jnp):
    with hk.new_context(rng=42):
        hk.grad(lambda x: busy(hk, jnp, x))(jnp.ones([]))
        assert hk.Module(name="m").module_name == "m_1"


@clause("CTX-13")
def test_jit_inside_a_context(hk, jax, jnp):
    jitted = jax.jit(lambda x: busy(hk, jnp, x))
    with hk.new_context(rng=42):
        assert_identical(jitted(jitted(jnp.ones([]))), jnp.full([], 4, jnp.float32))
        assert hk.get_state("calls") == 2
        assert hk.Module(name="m").module_name == "m_2"


@clause("CTX-13")
def test_a_jitted_function_may_be_transformed(hk, jax, jnp):
    jitted = jax.jit(lambda x: busy(hk, jnp, x))
    assert hk.transform_with_state(jitted).init(0, 1.0)[0] == {"~": {"w": 2}}


@clause("CTX-14")
def test_settings(hk):
    def reserve_size():
        sequence = hk.PRNGSequence(0)
        next(sequence)
        return len(sequence.internal_state[1]) + 1

    with hk.config.context(rng_reserve_size=3):
        with hk.config.context(check_jax_usage=False, restore_flatmap=False):
            assert reserve_size() == 3
        hk.config.set(rng_reserve_size=5)
        assert reserve_size() == 5
    assert reserve_size() == 1
    try:
        hk.config.set(rng_reserve_size=2)
        assert reserve_size() == 2
    finally:
        hk.config.set(rng_reserve_size=1)
