"""Properties of contexts and modules that are no part of the spec."""

import contextvars
import functools
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refnn as hk
from refnn import numpy as jnp
from refnn.modules.naming import Names


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.from_regex(r"[ab](_0?[0-2]){0,2}", fullmatch=True), max_size=12))
def test_no_two_modules_get_the_same_path(requests):
    names, paths = Names(), []
    for name in requests:
        if name in paths and name[-2:] in ("_0", "_1", "_2"):
            with pytest.raises(ValueError, match="not unique"):
                names.claim("", name)
        else:
            paths.append(names.claim("", name))
            assert paths[-1].startswith(name)
    assert len(set(paths)) == len(paths)


def test_a_finished_context_is_freed_without_the_collector():
    gc.disable()
    try:
        with hk.new_context(rng=0) as context:
            hk.nets.MLP([2, 2])(jnp.ones((1, 2)))
        watcher = weakref.ref(context)
        del context
        assert watcher() is None
    finally:
        gc.enable()


def test_threads_in_one_context_get_keys_and_names_of_their_own():
    context, interval = hk.new_context(rng=0), sys.getswitchinterval()

    def work(_):
        with context:
            return tuple(hk.next_rng_key().tolist()), hk.Module().module_name

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            keys, names = zip(*pool.map(work, range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert len(set(keys)) == len(set(names)) == 200


def test_a_context_ends_though_a_generator_has_a_name_scope_open():
    def suspended():
        with hk.name_scope("inner"):
            yield

    def run():
        generator = suspended()
        with hk.new_context():
            next(generator)
        with pytest.raises(ValueError, match="must be used as part of"):
            hk.current_name()
        generator.close()

    contextvars.copy_context().run(run)


def test_building_and_calling_a_module_prints_nothing_of_its_arguments():
    class Unprintable:
        def __repr__(self):
            raise AssertionError("printed")

    class Layer(hk.Module):
        def __init__(self, argument):
            super().__init__()

        def __call__(self):
            return hk.current_name()

    with hk.new_context():
        assert Layer(Unprintable())() == "layer"


def test_a_subclass_inherits_a_custom_repr():
    class Base(hk.Module):
        def __repr__(self):
            return "custom"

    class Derived(Base):
        pass

    with hk.new_context():
        assert repr(Derived()) == "custom"


def test_a_module_pickles():
    with hk.new_context():
        twin = pickle.loads(pickle.dumps(hk.Linear(3, name="head")))
    assert (twin.module_name, repr(twin)) == ("head", "Linear(output_size=3, name='head')")


def test_jit_follows_the_settings():
    @hk.jit
    def spare_keys(seed):
        keys = hk.PRNGSequence(seed)
        next(keys)
        return len(keys.internal_state[1])

    assert spare_keys(0) == 0
    with hk.config.context(rng_reserve_size=3):
        assert spare_keys(0) == 2
        hk.config.set(rng_reserve_size=5)
        assert spare_keys(0) == 4
    assert spare_keys(0) == 0


def test_a_jitted_apply_follows_policies_and_hooks():
    def doubled(next_f, args, kwargs, context):
        out = next_f(*args, **kwargs)
        return out if out is None else 2 * out

    model = hk.transform(lambda: hk.Bias(b_init=jnp.ones)(jnp.zeros((1, 1))))
    apply = functools.partial(hk.jit(model.apply), model.init(None), None)
    half = hk.mixed_precision.parse_policy("c=f16,o=f16")
    assert apply().dtype == "float32"
    hk.mixed_precision.set_policy(hk.Bias, half)
    try:
        assert apply().dtype == "float16"
    finally:
        hk.mixed_precision.clear_policy(hk.Bias)
    with hk.mixed_precision.push_policy("bias", half):
        assert apply().dtype == "float16"
    with hk.intercept_methods(doubled):
        assert apply() == 2
    with hk.new_context(), hk.custom_getter(lambda next_getter, value, _: next_getter(3 * value)):
        assert apply() == 3
    assert (apply().dtype, apply()) == ("float32", 1)


def test_jit_follows_a_setting_that_is_made_for_good():
    shown = hk.jit(lambda: hk.transform(lambda: "(" in repr(hk.Module())).apply({}, None))
    assert shown()
    hk.config.set(module_auto_repr=False)
    try:
        assert not shown()
    finally:
        hk.config.set(module_auto_repr=True)


def test_jit_finds_static_arguments_of_apply_by_name():
    model = hk.transform(lambda x, double: 2 * x if double else x)
    apply = hk.jit(model.apply, static_argnames="double")
    assert [apply({}, None, 1.0, True), apply({}, None, 1.0, False)] == [2, 1]


def test_a_jitted_function_advances_a_sequence_that_it_closes_over():
    keys, twin = hk.PRNGSequence(0), hk.PRNGSequence(0)
    draw = hk.jit(lambda: next(keys))
    assert [draw().tolist() for _ in range(3)] == [next(twin).tolist() for _ in range(3)]


def test_state_first_read_under_remat_is_still_there_afterwards():
    def f(x):
        y = hk.remat(lambda x: x * hk.get_state("s"))(x)
        hk.set_state("s", hk.get_state("s") + y)

    apply = hk.transform_with_state(f).apply
    for run in [apply, hk.jit(apply)]:
        assert run({}, {"~": {"s": jnp.full([], 2.0)}}, None, 3.0)[1] == {"~": {"s": 8}}
