"""Cases for spec/random.md."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

from refnn.conformance import vectors
from refnn.conformance.cases import draws
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within, ulps

EPS = np.finfo(np.float32).eps


def each_draw(groups):
    return pytest.mark.parametrize(
        ("name", "draw"),
        [
            pytest.param(name, draw, id=name, marks=clause(id))
            for id, group in groups.items()
            for name, draw in group.items()
        ],
    )


@pytest.fixture(scope="module")
def recorded():
    return vectors.load("draws")


@pytest.fixture
def key(jax, rng):
    return jax.random.PRNGKey(int(rng.integers(2**31)))


def assert_frequencies(samples, probabilities):
    """By Hoeffding's inequality, a frequency leaves this bound less than once in 10**9 runs."""
    frequencies = np.bincount(np.asarray(samples), minlength=len(probabilities)) / len(samples)
    assert_within(frequencies, probabilities, np.sqrt(np.log(2e9) / (2 * len(samples))))


@clause("RND-13")
@each_draw(draws.EXACT)
def test_draw_is_the_recorded_one(jax, recorded, name, draw):
    assert_identical(draws.run(jax, name, draw), recorded[name], "eager")
    assert_identical(draws.run(jax, name, draw, jax.jit), recorded[name], "under jit")


@clause("RND-13")
@each_draw(draws.CLOSE)
def test_draw_is_close_to_the_recorded_one(jax, recorded, name, draw):
    # Each library may be 4 ulps off in a logarithm's result, or in erfinv's argument, which a
    # normal magnifies by about exp(x**2 / 2).
    x = recorded[name]
    bound = 8 * EPS * (np.exp(x * x / 2) if "normal" in name else 1 + abs(x))
    assert_within(draws.run(jax, name, draw), x, bound, "eager")
    assert_within(draws.run(jax, name, draw, jax.jit), x, bound, "under jit")


@clause("RND-1")
@pytest.mark.parametrize(
    ("seed", "words"),
    [
        (42, [0, 42]),
        (-1, [2**32 - 1, 2**32 - 1]),
        (2**32 + 5, [1, 5]),
        (np.int64(2**40 + 3), [256, 3]),
        (np.int32(-1), [0, 2**32 - 1]),
    ],
    ids=str,
)
def test_key_holds_its_seed(jax, seed, words):
    assert_identical(jax.random.PRNGKey(seed), np.uint32([0, words[1]]))
    with jax.enable_x64():
        assert_identical(jax.random.PRNGKey(seed), np.uint32(words))


@clause("RND-1", "RND-2", "RND-13")
def test_seed_and_data_may_be_traced(jax):
    fold = jax.jit(lambda seed, data: jax.random.fold_in(jax.random.PRNGKey(seed), data))
    assert_identical(fold(42, 1), np.uint32([64467757, 2916123636]))


@clause("RND-1")
@pytest.mark.parametrize("seed", [1.5, [1, 2], np.array([1])], ids=str)
def test_seed_is_one_integer(jax, seed):
    with pytest.raises(TypeError):
        jax.random.PRNGKey(seed)


@clause("RND-2")
def test_split_agrees_with_fold_in_at_any_count(jax, key):
    folded = np.stack([jax.random.fold_in(key, i) for i in range(6)])
    assert_identical(jax.random.split(key), folded[:2])
    assert_identical(jax.random.split(key, 0), folded[:0])
    assert_identical(jax.random.split(key, (2, 3)), folded.reshape(2, 3, 2))


@clause("RND-2")
def test_fold_in_takes_32_bits(jax, jnp, key):
    assert_identical(jax.random.fold_in(key, jnp.array(-1)), jax.random.fold_in(key, 2**32 - 1))
    for data in (-1, 2**32):
        with pytest.raises(OverflowError):
            jax.random.fold_in(key, data)


@clause("RND-2")
def test_fold_in_refuses_a_float(jax, key):
    with pytest.raises(TypeError):
        jax.random.fold_in(key, 1.5)


@clause("RND-3")
def test_bits_merge_the_words_of_split(jax, key):
    a, b = np.asarray(jax.random.split(key, 6)).T.reshape(2, 2, 3)
    for dtype in (np.uint8, np.uint16, np.uint32):
        assert_identical(jax.random.bits(key, (2, 3), dtype), (a ^ b).astype(dtype))
    with jax.enable_x64():
        assert_identical(jax.random.bits(key, (2, 3)), a.astype(np.uint64) << 32 | b)
    with pytest.raises(ValueError):
        jax.random.bits(key, (), np.int32)


@clause("RND-4")
@pytest.mark.parametrize(
    ("dtype", "width", "digits"),
    [("float16", 16, 10), ("bfloat16", 8, 7), ("float32", 32, 23), ("float64", 64, 52)],
)
def test_fractions_are_the_top_bits(jax, key, dtype, width, digits):
    with jax.enable_x64():
        top = np.asarray(jax.random.bits(key, (50,), f"uint{width}")) >> width - digits
        assert_identical(jax.random.uniform(key, (50,), dtype), (top / 2**digits).astype(dtype))


@clause("RND-4")
def test_reversed_bounds_give_minval(jax, key):
    assert_identical(jax.random.uniform(key, (3,), minval=2, maxval=1), np.float32([2, 2, 2]))


@clause("RND-5")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_normal_inverts_erf(jax, key, dtype):
    low = float(ml_dtypes.finfo(dtype).eps) / 2 - 1
    u = np.asarray(jax.random.uniform(key, (500,), dtype, low, 1)).astype(np.float64)
    actual, expected = jax.random.normal(key, (500,), dtype), np.sqrt(2) * special.erfinv(u)
    assert actual.dtype == dtype
    # Three roundings, and what a float32's error in u**2 does to erfinv.
    assert_within(actual, expected, ulps(expected, dtype, 3) + EPS * np.exp(expected**2 / 2))


@clause("RND-5")
def test_truncated_normal_never_touches_its_bounds(jax, key):
    x = np.asarray(jax.random.truncated_normal(key, 1, 1.125, (2000,), "bfloat16"))
    assert (x.min(), x.max()) == (1 + 2**-7, 1.125 - 2**-7)


@clause("RND-6")
def test_gumbel_is_finite_at_a_fraction_of_zero(jax, key):
    assert (np.asarray(jax.random.uniform(key, (4000,), "bfloat16")) == 0).any()
    assert np.isfinite(np.asarray(jax.random.gumbel(key, (4000,), "bfloat16"))).all()
    with pytest.raises(ValueError):
        jax.random.gumbel(key, mode="medium")


@clause("RND-7")
def test_bernoulli_compares_a_fraction(jax, key, rng):
    p = np.append(rng.random(48), [0, 1]).astype(np.float32)
    assert_identical(jax.random.bernoulli(key, p), np.asarray(jax.random.uniform(key, (50,))) < p)
    with pytest.raises(TypeError):
        jax.random.bernoulli(key, 1)


@clause("RND-7")
def test_high_mode_resolves_less_than_epsilon(jax, key):
    p = ml_dtypes.bfloat16(2**-10)  # a single fraction would give 2**-7
    heads = np.asarray(jax.random.bernoulli(key, p, (2**17,), "high")).sum()
    assert_within(heads, 2**7, 6.5 * 2**3.5)  # standard deviations


@clause("RND-8")
def test_randint_stays_within_the_dtype(jax, key):
    x = jax.random.randint(key, (20_000,), 252, 1000, np.uint8)
    assert x.dtype == np.uint8
    assert_frequencies(np.asarray(x) - 252, [0.25] * 4)
    assert_identical(jax.random.randint(key, (2,), 5, 2), np.int32([5, 5]))
    with pytest.raises(TypeError):
        jax.random.randint(key, (), 0, 3, np.float32)


@clause("RND-8")
def test_randint_takes_large_python_bounds(jax, key):
    lower_word = jax.random.bits(jax.random.split(key)[1], (9,))
    assert_identical(jax.random.randint(key, (9,), 0, 2**32, np.uint32), lower_word)


@clause("RND-9")
def test_categorical_follows_softmax(jax, key):
    logits = np.float32([1, -np.inf, 0, 2])
    x = np.asarray(jax.random.categorical(key, logits, shape=(20_000,)))
    assert_frequencies(x, special.softmax(logits))
    assert 1 not in x


@clause("RND-9")
def test_categorical_without_replacement_never_repeats(jax, key):
    x = jax.random.categorical(key, np.zeros((2, 4), np.float32), shape=(4, 2), replace=False)
    assert_identical(np.sort(x, 0).T, np.int32([range(4), range(4)]))
    with pytest.raises(ValueError):
        jax.random.categorical(key, np.zeros(4, np.float32), shape=(5,), replace=False)


@clause("RND-10")
@pytest.mark.parametrize("size", [0, 1, 7])
def test_permutation_moves_whole_slices(jax, key, rng, size):
    order, x = np.asarray(jax.random.permutation(key, size)), rng.random((3, size), np.float32)
    assert_identical(np.sort(order), np.arange(size, dtype=np.int32))
    assert_identical(jax.random.permutation(key, x, axis=1), x[:, order])


@clause("RND-11")
def test_choice_follows_unnormalized_weights(jax, key):
    x = np.asarray(jax.random.choice(key, 4, (20_000,), p=np.int32([0, 3, 0, 1])))
    assert_frequencies(x, [0, 0.75, 0, 0.25])
    assert set(x) == {1, 3}


@clause("RND-11")
@pytest.mark.parametrize(
    "arguments", [(0,), (3, (4,), False), (3, (), True, np.ones(2))], ids=["none", "few", "weights"]
)
def test_choice_needs_enough_slices_and_weights(jax, key, arguments):
    with pytest.raises(ValueError):
        jax.random.choice(key, *arguments)


@clause("RND-11")
def test_empty_choice_keeps_the_other_axes(jax, key):
    assert jax.random.choice(key, draws.GRID, (0,), axis=1).shape == (2, 0, 4)


@clause("RND-12")
def test_parameters_broadcast_to_the_shape(jax, key):
    low, high = np.float32([[0], [1]]), np.float32([2, 3, 4])
    assert jax.random.truncated_normal(key, low, high).shape == (2, 3)
    assert jax.random.bernoulli(key, low, (4, 2, 5)).shape == (4, 2, 5)
    for draw in (
        lambda: jax.random.uniform(key, (), maxval=high),
        lambda: jax.random.truncated_normal(key, low, high, (3,)),
        lambda: jax.random.bernoulli(key, low, (1, 1)),
        lambda: jax.random.randint(key, (2,), 0, np.int32([2, 3, 4])),
        lambda: jax.random.normal(key, (), np.int32),
    ):
        with pytest.raises(ValueError):
            draw()


@clause("RND-13")
def test_bounds_are_differentiable(jax, key):
    with jax.enable_x64():
        u = float(jax.random.uniform(key))
        slopes = jax.grad(lambda *b: jax.random.uniform(key, (), None, *b), (0, 1))(-1.0, 2.0)
        assert_within(slopes, [1 - u, u], ulps(1, np.float64, 2))

        # CDF(x) = (1 - u) CDF(lower) + u CDF(upper), and a CDF's slope is the density.
        draw = jax.value_and_grad(lambda *b: jax.random.truncated_normal(key, *b), (0, 1))
        x, slopes = draw(-1.0, 2.0)
        ratios = np.exp((float(x) ** 2 - np.array([-1, 2]) ** 2) / 2)
        assert_within(slopes, ratios * [1 - u, u], ulps(ratios, np.float64, 32))


@clause("RND-13")
def test_gradient_counts_how_often_an_element_was_drawn(jax, jnp, key):
    counts = np.bincount(np.asarray(jax.random.choice(key, 4, (9,))), minlength=4)
    drawn = lambda x: jax.random.choice(key, x, (9,)).sum() + jax.random.permutation(key, x).sum()
    assert_within(jax.grad(drawn)(jnp.zeros(4)), counts + 1, 0)


@clause("RND-14")
@pytest.mark.parametrize("name", ["split", "bits", "uniform", "normal", "gumbel", "bernoulli"])
def test_only_one_key_is_a_key(jax, key, name):
    draw = getattr(jax.random, name)
    assert_identical(draw(np.asarray(key)), draw(key))
    with pytest.raises(ValueError):
        draw(jax.random.split(key))
    for wrong in (0, None, [0, 1], (2, 3), np.int32([0, 1]), np.uint32([0, 1, 2])):
        with pytest.raises(TypeError):
            draw(wrong)


@clause("RND-15")
def test_huge_draws_are_refused(jax, key):
    assert jax.eval_shape(lambda k: jax.random.normal(k, (2**32 - 1,)), key).size == 2**32 - 1
    with pytest.raises(ValueError):
        jax.eval_shape(lambda k: jax.random.normal(k, (2**16, 2**16)), key)


@clause("RND-4")
def test_the_first_fractions_of_the_seed_42(jax):
    drawn = jax.random.uniform(jax.random.PRNGKey(42), (3,))
    assert_identical(drawn, np.float32([0.48870957, 0.67979717, 0.6162715]))


@clause("RND-6")
def test_there_is_no_mode_above_high(jax, key):
    with pytest.raises(ValueError):
        jax.random.gumbel(key, mode="highest")
