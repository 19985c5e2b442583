"""Cases for spec/transforms.md."""

import inspect
from types import MappingProxyType

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


@pytest.fixture
def scale(hk, jnp):
    return lambda x: x * hk.get_parameter("w", [], init=jnp.ones)


@pytest.fixture
def count(hk, jnp):
    def count():
        n = hk.get_state("n", [], init=jnp.zeros)
        hk.set_state("n", n + 1)
        return n

    return count


@clause("TFM-1")
def test_init_and_apply(hk, jnp, scale):
    model = hk.transform(scale)
    assert isinstance(model, hk.Transformed)
    assert tuple(model) == (model.init, model.apply)
    params = model.init(None, 3.0)
    assert params == {"~": {"w": 1}}
    assert type(params) is type(params["~"]) is dict
    assert model.apply({"~": {"w": jnp.full([], 2.0)}}, None, 3.0) == 6
    with pytest.raises(ValueError):
        model.apply(None, None, 3.0)


@clause("TFM-1")
def test_running_init(hk):
    modes = []
    model = hk.transform(lambda: modes.append(hk.running_init()))
    model.apply(model.init(None), None)
    model.apply(None, None)
    assert modes == [True, False, False]


@clause("TFM-2")
def test_init_returns_first_state_and_apply_last(hk, count):
    def f():
        hk.set_state("set", 5)
        hk.set_state("set", 6)
        return count(), count()

    model = hk.transform_with_state(f)
    assert isinstance(model, hk.TransformedWithState)
    params, state = model.init(None)
    assert (params, state) == ({}, {"~": {"set": 5, "n": 0}})
    assert model.apply(params, state, None) == ((0, 1), {"~": {"set": 6, "n": 2}})


@clause("TFM-3")
def test_apply_carries_state_through(hk, count):
    model, untouched = hk.transform_with_state(count), object()
    state = {"other": {"x": untouched}, "empty": {}}
    assert model.apply({}, state, None)[1] == {**state, "~": {"n": 1}}
    assert state == {"other": {"x": untouched}, "empty": {}}
    assert model.apply({}, None, None)[1] == {"~": {"n": 1}}


@clause("TFM-4", "TFM-5")
def test_transform_refuses_state(hk, count):
    for model in [hk.transform(count), hk.without_state(hk.transform_with_state(count))]:
        for function, arguments in [(model.init, [None]), (model.apply, [{}, None])]:
            with pytest.raises(ValueError, match="transform_with_state") as caught:
                function(*arguments)
            assert caught.type.__name__ == "NonEmptyStateError"


@clause("TFM-5")
def test_adding_and_dropping_state(hk, scale):
    stateless = hk.without_state(hk.transform_with_state(scale))
    stateful = hk.with_empty_state(stateless)
    assert (type(stateless), type(stateful)) == (hk.Transformed, hk.TransformedWithState)
    params = stateless.init(None, 3.0)
    assert stateful.init(None, 3.0) == (params, {})
    assert stateless.apply(params, None, 3.0) == 3
    assert stateful.apply(params, {"ignored": {"x": 1}}, None, 3.0) == (3, {})


@clause("TFM-6")
def test_without_apply_rng(hk):
    f = lambda x: (x, hk.maybe_next_rng_key())
    stateless = hk.without_apply_rng(hk.transform(f))
    stateful = hk.without_apply_rng(hk.transform_with_state(f))
    assert (type(stateless), type(stateful)) == (hk.Transformed, hk.TransformedWithState)
    assert stateless.apply(stateless.init(0, 7), 7) == (7, None)
    assert stateful.apply(*stateful.init(0, 7), 7) == ((7, None), {})
    with pytest.raises(ValueError):
        hk.without_apply_rng(f)
    with pytest.raises(ValueError):
        hk.transform(f, apply_rng=False)


@clause("TFM-7")
def test_leading_arguments_that_are_accepted(hk, jax):
    model, key = hk.transform_with_state(hk.next_rng_key), jax.random.PRNGKey(42)
    for rng in [42, key, np.asarray(key)]:
        drawn, _ = model.apply(MappingProxyType({}), MappingProxyType({}), rng)
        assert_identical(drawn, jax.random.split(key)[1])


@clause("TFM-7")
def test_leading_arguments_that_are_refused(hk, jax, jnp):
    stateless, stateful = hk.transform(lambda: 0), hk.transform_with_state(lambda: 0)
    key = jax.random.PRNGKey(0)
    for rng in ["key", 1.0, [1, 2], {}, jnp.ones(2), jax.random.split(key)]:
        for function, leading in [(stateless.init, []), (stateless.apply, [{}])]:
            with pytest.raises(ValueError):
                function(*leading, rng)
    for arguments in [(key, {}, None), ({}, key, None), (({}, {}), None, None)]:
        with pytest.raises(TypeError):
            stateful.apply(*arguments)


@clause("TFM-8")
def test_other_arguments_go_to_the_function(hk):
    model = hk.transform(lambda state, rng=None, *, f=None: (state, rng, f))
    assert model.init(None, state=1) == {}
    assert model.apply({}, None, 1, 2, f=3) == (1, 2, 3)
    assert hk.transform(lambda x: x).apply(params={}, rng=None, x=1) == 1
    with pytest.raises(TypeError, match="position"):
        model.apply({}, None, state=1)
    with pytest.raises(TypeError, match="position"):
        hk.without_apply_rng(model).apply({}, 1, rng=2)


@clause("TFM-9")
def test_signatures(hk):
    def f(x: float, *, flag=True) -> int: ...

    stateless, stateful = hk.transform(f), hk.transform_with_state(f)
    for function, leading, returns in [
        (stateless.init, ["rng"], hk.Params),
        (stateless.apply, ["params", "rng"], int),
        (stateful.init, ["rng"], tuple[hk.Params, hk.State]),
        (stateful.apply, ["params", "state", "rng"], tuple[int, hk.State]),
        (hk.without_apply_rng(stateless).apply, ["params"], int),
        (hk.without_apply_rng(stateful).apply, ["params", "state"], tuple[int, hk.State]),
        (hk.with_empty_state(stateless).init, ["rng"], tuple[hk.Params, hk.State]),
    ]:
        signature = inspect.signature(function)
        assert list(signature.parameters) == [*leading, "x", "flag"]
        assert signature.parameters["x"] == inspect.signature(f).parameters["x"]
        assert signature.return_annotation == returns


@clause("TFM-10")
def test_both_functions_are_pure(hk, jax, jnp, count):
    def f(x):
        draw = lambda shape, dtype: jax.random.uniform(hk.next_rng_key(), shape, dtype)
        return (x * hk.get_parameter("w", x.shape, init=draw)).sum() + count()

    model, key, x = hk.transform_with_state(f), jax.random.PRNGKey(0), jnp.arange(3.0)
    jitted_init, jitted_apply = jax.jit(model.init), jax.jit(model.apply)
    for init in [model.init, model.init, jitted_init, jitted_init]:
        params, state = init(key, x)
        assert_identical(params["~"]["w"], jax.random.uniform(jax.random.split(key)[1], [3]))
    for n in [1, 2]:
        _, state = jitted_apply(params, state, None, x)
        assert state == {"~": {"n": n}}
    gradient, _ = jax.grad(model.apply, has_aux=True)(params, state, None, x)
    assert_identical(gradient["~"]["w"], x)
    assert jax.eval_shape(model.init, key, x)[0]["~"]["w"].shape == (3,)


@clause("TFM-11")
def test_transform_and_run(hk, jax):
    def runs(**options):
        seen = []

        @hk.testing.transform_and_run(**options)
        def f(label):
            keys = hk.maybe_get_rng_sequence_state()
            hk.set_state("allowed", 1)
            seen.append((label, hk.running_init(), keys and keys[0].tolist()))
            return len(seen)

        return f("a"), seen

    assert runs() == (2, [("a", True, [0, 42]), ("a", False, [0, 43])])
    assert runs(seed=None) == (2, [("a", True, None), ("a", False, None)])
    assert runs(seed=7, run_apply=False, map_rng=lambda k: k + 1) == (None, [("a", True, [1, 8])])
    wrapped = []
    runs(jax_transform=lambda f: wrapped.append(f) or f)
    assert len(wrapped) == 2
    assert hk.testing.transform_and_run(lambda text: len(text), jax_transform=jax.jit)("abc") == 3
