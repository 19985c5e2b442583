"""Cases for spec/random.md."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special, stats

from refnn.conformance import vectors
from refnn.conformance.cases import draws
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within, ulps

EPS = np.finfo(np.float32).eps
# Among these fractions are both the least and the greatest that there are.
EXTREME_SEED, EXTREME_SHAPE = 272, (2**17,)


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


def assert_distribution(samples, cdf):
    """The bound of Dvoretzky, Kiefer and Wolfowitz, at the same odds.

    A sample stands for all that lies within a step of its dtype, and so could have rounded to it.
    """
    x = np.sort(np.asarray(samples).astype(np.float64))
    assert np.isfinite(x).all()
    step, ranks = ulps(x, samples.dtype, 1), np.arange(len(x)) / len(x)
    excess = np.maximum(cdf(x - step) - ranks, ranks + 1 / len(x) - cdf(x + step))
    assert_within(max(excess.max(), 0), 0, np.sqrt(np.log(2e9) / (2 * len(x))))


def assert_count(count, trials, p):
    assert stats.binom.ppf(1e-9, trials, p) <= count <= stats.binom.isf(1e-9, trials, p)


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
    u = np.asarray(jax.random.uniform(key, (500,), "float32", EPS / 2 - 1, 1)).astype(np.float64)
    actual, expected = jax.random.normal(key, (500,), dtype), np.sqrt(2) * special.erfinv(u)
    assert actual.dtype == dtype
    # Three roundings, and what a float32's error in u**2 does to erfinv.
    assert_within(actual, expected, ulps(expected, dtype, 3) + EPS * np.exp(expected**2 / 2))


@clause("RND-5")
def test_truncated_normal_never_touches_its_bounds(jax, key):
    x = np.asarray(jax.random.truncated_normal(key, 1, 1.125, (2000,), "bfloat16"))
    assert (x.min(), x.max()) == (1 + 2**-7, 1.125 - 2**-7)


@clause("RND-6")
def test_gumbel_is_finite_at_a_fraction_of_zero(jax):
    key = jax.random.PRNGKey(EXTREME_SEED)
    assert (np.asarray(jax.random.uniform(key, EXTREME_SHAPE)) == 0).any()
    for dtype in ("bfloat16", "float32"):
        assert np.isfinite(np.asarray(jax.random.gumbel(key, EXTREME_SHAPE, dtype))).all()
    with pytest.raises(ValueError):
        jax.random.gumbel(key, mode="medium")


@clause("RND-7")
def test_bernoulli_compares_a_fraction(jax, key, rng):
    p = np.concatenate([rng.random(48), [0, 1]]).astype(np.float32)
    assert_identical(jax.random.bernoulli(key, p), np.asarray(jax.random.uniform(key, (50,))) < p)
    with pytest.raises(TypeError):
        jax.random.bernoulli(key, 1)


@clause("RND-7")
def test_high_mode_resolves_less_than_epsilon(jax, key):
    p = ml_dtypes.bfloat16(2**-10)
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


@clause("RND-4")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_spans_the_whole_dtype(jax, key, dtype):
    most = float(ml_dtypes.finfo(dtype).max)
    with jax.enable_x64(dtype == "float64"):
        x = jax.random.uniform(key, (5000,), dtype, -most, most)
    assert_distribution(x, lambda x: (x / most + 1) / 2)


@clause("RND-4")
@pytest.mark.parametrize(("dtype", "low"), [("float16", 64), ("bfloat16", 8), ("float32", 2**19)])
def test_uniform_never_reaches_maxval(jax, key, dtype, low):
    x = np.asarray(jax.random.uniform(key, (2000,), dtype, low, low + 1)).astype(np.float64)
    assert (x.min(), x.max()) == (low, low + 1 - 1 / 16)


@clause("RND-4")
def test_a_bound_beyond_the_dtype_raises(jax, key):
    with pytest.raises(OverflowError):
        jax.random.uniform(key, (), "float16", 0, 1e5)


@clause("RND-16")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "law"),
    [("normal", stats.norm), ("gumbel", stats.gumbel_r)],
    ids=["normal", "gumbel"],
)
def test_16_bit_draws_are_fair_into_their_tails(jax, key, dtype, name, law):
    x = getattr(jax.random, name)(key, (2**18,), dtype)
    assert x.dtype == dtype
    assert_distribution(x, law.cdf)
    x, p = np.asarray(x).astype(np.float64), 2.0**-12
    assert_count((x < law.ppf(p)).sum(), len(x), p)
    assert_count((x > law.isf(p)).sum(), len(x), p)


@clause("RND-16")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_probabilities_are_kept(jax, jnp, key, dtype):
    n, p = 2**18, jnp.array([1, 2.0**-13], dtype)
    share = 2.0**-13 / (1 + 2.0**-13)
    assert_count(int(jax.random.bernoulli(key, p[1], (n,)).sum()), n, 2.0**-13)
    assert_count(int(jax.random.categorical(key, jnp.log(p), shape=(n,)).sum()), n, share)
    assert_count(int(jax.random.choice(key, 2, (n,), p=p).sum()), n, share)
    even = jnp.ones(3000, dtype)
    assert_frequencies(jax.random.choice(key, 3000, (5000,), p=even) // 1000, [1 / 3] * 3)
    assert_frequencies(jax.random.categorical(key, even, shape=(1500,)) // 1000, [1 / 3] * 3)


TAILS = [(5.5, 1e6), (-np.inf, -8), (3.5, 3.75), (-41, -40), (300, np.inf), (2.5, 1e6), (-1e6, 1)]


@clause("RND-5")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("lower", "upper"), TAILS, ids=str)
def test_truncated_normal_in_the_tails(jax, key, dtype, lower, upper):
    with jax.enable_x64(dtype == "float64"):
        x = jax.random.truncated_normal(key, lower, upper, (4000,), dtype)
    assert x.dtype == dtype
    assert_distribution(x, stats.truncnorm(lower, upper).cdf)


@clause("RND-5", "RND-13")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tails_invert_the_cdf_and_have_its_slopes(jax, key, dtype):
    lower, upper = np.array([(3.01, 50), (-7, -6), (5.5, 1e6), (-1, 2)], dtype).T
    law = stats.truncnorm(np.float64(lower), np.float64(upper))
    with jax.enable_x64(dtype == "float64"):
        u = np.asarray(jax.random.uniform(key, (200, 4), dtype), np.float64)
        draw = jax.jit(lambda *bounds: jax.random.truncated_normal(key, *bounds, u.shape, dtype))
        x, slopes = draw(lower, upper), jax.grad(lambda *b: draw(*b).sum(), (0, 1))(lower, upper)
    expected = law.ppf(u)
    # A few roundings of the result, and of the fraction, which a low density magnifies.
    bound = ulps(expected, dtype, 8) + ulps(1, dtype, 8) / law.pdf(expected)
    assert_within(x, expected, bound)
    for slope, end, weight in zip(slopes, (lower, upper), (1 - u, u), strict=True):
        exact = (weight * np.exp((expected**2 - np.float64(end) ** 2) / 2)).sum(0)
        assert_within(slope, exact, len(u) * np.sqrt(np.finfo(dtype).eps))


@clause("RND-5", "RND-7")
def test_the_extreme_fractions_give_nothing_extreme(jax):
    key = jax.random.PRNGKey(EXTREME_SEED)
    u = np.asarray(jax.random.uniform(key, EXTREME_SHAPE))
    assert (u.min(), u.max()) == (0, 1 - EPS)
    for bounds in [(-1e6, 1e6), (2.5, 1e6), (-1e6, -2.5), (4, 1e6), (-1e6, -4)]:
        assert np.abs(jax.random.truncated_normal(key, *bounds, EXTREME_SHAPE)).max() < 8
    rare = lambda p: jax.random.bernoulli(key, p, EXTREME_SHAPE).sum()
    assert rare(1e-12) == jax.jit(rare)(1e-12) == 0


@clause("RND-8")
@pytest.mark.parametrize(
    ("dtype", "low", "span"),
    [("uint32", 0, 3 * 2**30), ("int32", -5, 3 * 2**29), ("int64", -(2**63), 3 * 2**62)],
)
def test_randint_is_fair_over_huge_ranges(jax, key, dtype, low, span):
    with jax.enable_x64(dtype == "int64"):
        draw = lambda *bounds: jax.random.randint(key, (20_000,), *bounds, dtype)
        x = jax.jit(draw)(*np.array([low, low + span], dtype))
        assert_identical(draw(low, low + span), x)
    assert_frequencies([(n - low) * 6 // span for n in x.tolist()], [1 / 6] * 6)


@clause("RND-8")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_randint_at_the_limits_of_the_dtype(jax, key, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    draw = lambda *bounds: set(jax.random.randint(key, (200,), *bounds, dtype).tolist())
    assert draw(most - 1, most + 1) == {most - 1, most}
    assert draw(least - 5, least + 2) == {least, least + 1}
    for bounds in [(most + 1, most + 9), (least - 9, least)]:
        with pytest.raises(OverflowError):
            draw(*bounds)


@clause("RND-9")
def test_huge_logits_keep_their_odds(jax, key):
    logits = np.float32([0, 1, 1]) + 2**23
    x = jax.random.categorical(key, logits, shape=(20_000,))
    assert_frequencies(x, special.softmax([0, 1, 1]))


@clause("RND-9")
def test_a_very_rare_category_can_win(jax):
    """One fraction gives noise below 15.95. The rest of the greatest one's digits carry it on."""
    key = jax.random.PRNGKey(EXTREME_SEED)
    u, fine = np.asarray(jax.random.uniform(key, (2, *EXTREME_SHAPE)), np.float64)
    noise, rare = -np.log(-np.log(u + EPS * fine)), u.argmax()
    logits = np.full(EXTREME_SHAPE, -np.inf, np.float32)
    logits[[0, rare]] = 0, noise[0] - (15.95 + noise[rare]) / 2
    assert noise[rare] > 16
    assert jax.random.categorical(key, logits) == rare


@clause("RND-11")
def test_choice_never_draws_a_weight_of_zero(jax, key, rng):
    p = np.float32(rng.random(2**17) * (np.arange(2**17) % 16 > 0))
    assert p[np.asarray(jax.random.choice(key, len(p), (2**16,), p=p))].all()
    distinct = lambda p: jax.random.choice(key, 3, (2,), False, p).tolist()
    for weights in ([1, 0, 0], [0, 0, 0]):
        with pytest.raises(ValueError):
            distinct(np.float32(weights))


@clause("RND-11")
@pytest.mark.parametrize("size", [1e-37, 1e38])
def test_choice_takes_weights_of_any_size(jax, key, size):
    x = jax.random.choice(key, 3, (20_000,), p=np.float32([1, 3, 2]) * np.float32(size))
    assert_frequencies(x, [1 / 6, 3 / 6, 2 / 6])


@clause("RND-5", "RND-16")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_ordinary_16_bit_range_is_drawn_in_16_bits(jax, jnp, key, dtype):
    mass = jax.random.uniform(key, (200,), dtype, -special.erf(2**0.5), special.erf(2**0.5))
    expected = 2**0.5 * special.erfinv(np.asarray(mass).astype(float))
    # A bound's erf may be rounded either way, and the inverse's slope is under 10.
    bound = 16 * float(jnp.finfo(dtype).eps)
    found = np.asarray(jax.random.truncated_normal(key, -2, 2, (200,), dtype)).astype(float)
    assert_within(found, expected, bound)
