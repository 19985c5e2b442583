"""Cases for spec/keys.md."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause

FIRST, SECOND = [64467757, 2916123636], [1705926158, 899080142]  # from the seed 42


def listed(keys):
    return [key.tolist() for key in keys]


@pytest.fixture
def key(jax):
    return jax.random.PRNGKey(42)


@pytest.fixture
def split(jax):
    """`split`, with plain lists for keys."""
    return lambda key, n: jax.random.split(np.asarray(key, np.uint32), n).tolist()


@clause("KEY-1")
def test_drawing_one_key(hk):
    sequence = hk.PRNGSequence(42)
    assert iter(sequence) is sequence
    assert listed([next(sequence), sequence.next()]) == [FIRST, SECOND]
    with hk.new_context(rng=42):
        assert listed([hk.next_rng_key(), hk.maybe_next_rng_key()]) == [FIRST, SECOND]


@clause("KEY-2")
def test_what_a_sequence_starts_from(hk, jax, jnp, key):
    first = lambda start: next(hk.PRNGSequence(start))
    for start in [42, np.int32(42), jnp.asarray(42), key, np.asarray(key), (key, ())]:
        assert first(start).tolist() == jax.jit(first)(start).tolist() == FIRST
    for start in [None, "42", 42.0, [0, 42], (0, 42), (key, [1]), jnp.ones(2), key[None]]:
        with pytest.raises(ValueError):
            hk.PRNGSequence(start)


@clause("KEY-3")
@pytest.mark.parametrize("kind", [np.int8, np.uint32, np.int64, np.uint64])
def test_any_integer_is_a_seed(hk, kind):
    assert next(hk.PRNGSequence(kind(42))).tolist() == FIRST


@clause("KEY-4")
def test_reserving_keys(hk, key, split):
    state, *two = split(key, 3)
    state, third = split(state, 2)
    sequence = hk.PRNGSequence(key)
    for reserve, draw in [
        (sequence.reserve, sequence.next),
        (hk.reserve_rng_keys, hk.next_rng_key),
    ]:
        with hk.new_context(rng=key):
            for n in [0, 2, 1]:
                reserve(n)
            assert listed(draw() for _ in range(4)) == [*two, third, split(state, 2)[1]]


@clause("KEY-5")
def test_drawing_several_keys(hk, key, split):
    with hk.new_context(rng=key):
        keys = hk.next_rng_keys(3).tolist()
        with pytest.raises(ValueError):
            hk.next_rng_keys(0)
    assert keys == split(key, 4)[1:]
    assert keys[:2] == [FIRST, [2465931498, 255383827]]

    sequence = hk.PRNGSequence(key)
    sequence.reserve(2)
    assert sequence.take(0) == ()
    state, *spare = split(key, 3)
    assert listed(sequence.take(4)) == spare + split(state, 3)[1:]


@clause("KEY-6")
def test_the_reserve_size(hk, key, split):
    state, *three = split(key, 4)
    with hk.config.context(rng_reserve_size=3):
        sequence = hk.PRNGSequence(key)
        assert listed(next(sequence) for _ in range(4)) == [*three, split(state, 4)[1]]
        for spare, full in [(1, [FIRST, *split(state, 3)[1:]]), (3, three), (5, three)]:
            sequence = hk.PRNGSequence(key)
            sequence.reserve(spare)
            sequence.reserve_up_to_full()
            assert listed(sequence.internal_state[1]) == full


@clause("KEY-7")
def test_saving_and_resuming(hk, key, split):
    sequence = hk.PRNGSequence(key)
    sequence.reserve(2)
    saved = sequence.internal_state
    assert listed([saved[0], *saved[1]]) == split(key, 3)
    expected = listed(sequence.take(3))
    sequence.replace_internal_state(saved)
    assert listed(sequence.take(3)) == expected
    with hk.new_context(rng=0):
        hk.replace_rng_sequence_state(saved)
        assert hk.next_rng_key().tolist() == expected[0]
        resumed = hk.PRNGSequence(hk.maybe_get_rng_sequence_state())
    assert listed(resumed.take(2)) == expected[1:]


@clause("KEY-8")
def test_a_context_without_keys(hk, key):
    with hk.new_context():
        assert hk.maybe_next_rng_key() is hk.maybe_get_rng_sequence_state() is None
        for attempt in [
            hk.next_rng_key,
            lambda: hk.next_rng_keys(2),
            lambda: hk.reserve_rng_keys(2),
            lambda: hk.replace_rng_sequence_state((key, ())),
        ]:
            with pytest.raises(ValueError) as caught:
                attempt()
            assert caught.type.__name__ == "MissingRNGError"


@clause("KEY-9")
def test_with_rng(hk, key):
    with hk.new_context(rng=key):
        with hk.with_rng(key):
            assert listed([hk.next_rng_key(), hk.to_module(hk.next_rng_key)()()]) == [FIRST, SECOND]
        assert hk.next_rng_key().tolist() == FIRST
    with hk.new_context():
        with hk.with_rng(42):
            assert hk.next_rng_key().tolist() == FIRST
        assert hk.maybe_next_rng_key() is None


@clause("KEY-10")
def test_optimize_rng_use(hk, jnp, key, split):
    names = []

    def f(x):
        names.append(hk.Module(name="m").module_name)
        hk.set_state("n", hk.get_state("n", [], init=jnp.zeros) + x)
        return [hk.next_rng_key() for _ in range(3)]

    with hk.new_context(rng=key):
        assert listed(hk.optimize_rng_use(f)(1.0)) == split(key, 4)[1:]
        assert hk.maybe_get_rng_sequence_state()[1] == ()
        assert (names, hk.get_state("n")) == (["m", "m"], 1)
    with hk.new_context():
        assert hk.optimize_rng_use(lambda: 7)() == 7


@clause("KEY-10")
def test_optimize_rng_use_counts_only_next_rng_key(hk, key, split):
    f = lambda: [hk.maybe_next_rng_key(), *hk.next_rng_keys(2), hk.next_rng_key()]
    state, reserved = split(key, 2)
    state, *two = split(state, 3)
    keys = hk.transform(hk.optimize_rng_use(f)).apply({}, key)
    assert listed(keys) == [reserved, *two, split(state, 2)[1]]


@clause("KEY-11")
def test_optimize_rng_use_inside_a_module(hk, jnp, key):
    def f():
        with hk.name_scope("m"):
            return hk.optimize_rng_use(lambda: hk.get_parameter("w", [], init=jnp.ones))()

    model = hk.transform(f)
    assert model.apply(model.init(key), key) == 1


@clause("KEY-12")
def test_initializers_use_up_keys(hk, jnp, key):
    drawn = []

    def f():
        hk.Linear(1)(jnp.ones([1, 1]))
        drawn.append(hk.next_rng_key())

    model = hk.transform(f)
    model.apply(model.init(key), key)
    assert listed(drawn) == [SECOND, FIRST]
