"""Random numbers: the wording of errors, the cost of a split, and the arithmetic underneath."""

import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import scipy.special

import refnn
from refnn import random

KEY = np.uint32([0, 7])


@pytest.mark.parametrize(
    ("mistake", "repair"),
    [
        (lambda: random.normal(3, (2,)), r"PRNGKey\(3\)"),
        (lambda: random.normal((2, 3), KEY), "key is the first argument"),
        (lambda: random.fold_in(np.int32(1), KEY), r"PRNGKey\(1\)"),
        (lambda: random.split(random.split(KEY)), r"keys\[i\]"),
        (lambda: random.PRNGKey(KEY), r"one integer, not uint32\[2\]"),
        (lambda: random.PRNGKey(0, impl="rbg"), "Leave `impl` out"),
        (lambda: random.bits(KEY, (2**32,)), "Split the key"),
        (lambda: random.split(KEY, -1), "negative"),
        (lambda: random.uniform(KEY, maxval=np.ones(3)), r"maxval.* ends in \(3,\)"),
        (lambda: random.uniform(KEY, dtype=int), "randint"),
        (lambda: random.permutation(KEY, 2.5), "an integer or an array"),
        (lambda: random.choice(KEY, 2, (3,), replace=False), "replace=True"),
        (lambda: random.categorical(KEY, np.ones((1, 3)), -1, (2, 2), False), r"exactly \(1,\)"),
    ],
)
def test_errors_name_the_repair(mistake, repair):
    with pytest.raises((TypeError, ValueError), match=repair):
        mistake()


def test_a_seed_has_at_most_64_bits():
    with pytest.raises(OverflowError):
        random.PRNGKey(2**63)


def test_a_split_is_a_count_and_a_cipher():
    program = refnn.make_program(random.split)(KEY)
    assert [step.op.name for step in program.equations] == ["iota", "threefry"]


def test_the_cipher_gives_its_published_answer_for_zeros():
    assert random.fold_in(np.uint32([0, 0]), 0).tolist() == [0x6B200159, 0x99BA4EFE]


@pytest.mark.parametrize("seed", range(5))
def test_float64_uniform_rounds_once(seed):
    rng = np.random.default_rng(seed)
    low, high = np.sort(rng.normal(size=(2, 300)) * 10.0 ** rng.integers(-9, 9, (2, 300)), axis=0)
    with refnn.enable_x64():
        fractions = random.uniform(KEY, (300,)).tolist()
        actual = random.uniform(KEY, (300,), None, low, high).tolist()
    exact = [Fraction(u) * Fraction(b - a) + Fraction(a) for u, a, b in zip(fractions, low, high)]
    assert actual == [float(x) for x in exact]


@pytest.mark.parametrize("size", [1, 2, 15, 16, 17, 256, 257, 1000])
def test_weighted_choice_is_a_search_of_the_running_totals(size):
    weights = np.random.default_rng(size).integers(1, 9, size).astype(np.float32)  # add up exactly
    targets = weights.sum() * (1 - random.uniform(KEY, (200,)).numpy())
    expected = np.searchsorted(np.cumsum(weights), targets)
    assert random.choice(KEY, size, (200,), p=weights).tolist() == expected.tolist()


def test_erfinv_is_within_an_ulp_from_end_to_end():
    edges = [1 - np.arange(2000) * 2.0**-24, 10.0 ** -np.arange(1, 38)]
    x = np.concatenate([np.linspace(-1, 1, 100_001), *edges]).astype(np.float32)
    with refnn.use_backend("cpu"):
        found = refnn.ops.erfinv(refnn.numpy.asarray(x)).numpy()
    np.testing.assert_array_max_ulp(found, scipy.special.erfinv(np.float64(x)).astype(x.dtype), 1)


def test_erf_is_within_three_ulps_from_end_to_end():
    tiny = 10.0 ** np.linspace(-37, -2, 20_000)
    x = np.concatenate([np.linspace(-5, 5, 200_001), tiny, [np.inf, -np.inf]]).astype(np.float32)
    with refnn.use_backend("cpu"):
        found = refnn.ops.erf(refnn.numpy.asarray(np.concatenate([x, [np.nan]]))).numpy()
    np.testing.assert_array_max_ulp(found[:-1], scipy.special.erf(np.float64(x)).astype(x.dtype), 3)
    assert np.isnan(found[-1])


def test_a_first_model_starts_without_scipy():
    program = (
        "import sys, refnn as hk\n"
        "with hk.use_backend('cpu'):\n"
        "    hk.transform(lambda x: hk.Linear(99)(x)).init(0, hk.numpy.ones(9))\n"
        "assert not {'scipy', 'ml_dtypes', 'safetensors', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
