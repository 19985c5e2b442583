"""Every verdict rests on these comparisons, so each must be able to fail."""

import ml_dtypes
import numpy as np
import pytest

from refnn.conformance.compare import assert_identical, assert_within, bounds_used, ulps


def test_the_bound_is_inclusive():
    assert_within(1.5, 1.0, 0.5)
    with pytest.raises(AssertionError, match=r"worst at \[\]: got 1.5, expected 1.0"):
        assert_within(1.5, 1.0, np.nextafter(0.5, 0))


def test_the_worst_element_is_the_furthest_for_its_bound():
    with pytest.raises(AssertionError) as caught:
        assert_within([[9.0, 0.0], [1.0, 0.0]], np.zeros((2, 2)), [[3.0], [0.125]], "output")
    assert str(caught.value) == (
        "output: 2 of 4 elements out of bounds\n"
        "worst at [1, 0]: got 1.0, expected 0.0, error 1 against a bound of 0.125"
    )


def test_under_a_bound_of_zero_the_worst_element_has_the_largest_error():
    with pytest.raises(AssertionError, match=r"worst at \[1\]"):
        assert_within([1, 5, 2], [0, 0, 0], 0)


def test_matching_nans_and_infinities_pass_even_a_nan_bound():
    special = [np.nan, np.inf, -np.inf]
    assert_within(special, special, np.nan)


@pytest.mark.parametrize(
    ("actual", "expected"), [(np.nan, 0), (0, np.nan), (np.inf, -np.inf), (1e308, np.inf)]
)
def test_unmatched_nans_and_infinities_fail_any_bound(actual, expected):
    with pytest.raises(AssertionError, match="error inf"):
        assert_within(actual, expected, np.inf)


def test_a_nan_bound_allows_no_error():
    with pytest.raises(AssertionError, match="bound of nan"):
        assert_within(1.0, 2.0, np.nan)


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match=r"got shape \(1,\), expected \(\)"):
        assert_within([0.0], 0.0, 1)
    assert_within(np.zeros((0, 3)), np.zeros((0, 3)), 0)


def test_large_integers_are_told_apart():
    with pytest.raises(AssertionError, match="error 1 "):
        assert_identical(np.uint64(2**64 - 1), np.uint64(2**64 - 2))


def test_identical_checks_the_dtype():
    assert_identical(np.ones(2, ml_dtypes.bfloat16), np.ones(2, ml_dtypes.bfloat16))
    with pytest.raises(AssertionError, match="got dtype bfloat16, expected float16"):
        assert_identical(np.ones(2, ml_dtypes.bfloat16), np.ones(2, np.float16))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_an_ulp_is_the_gap_to_the_next_number(dtype):
    values = np.array([0, 1e-7, 0.75, 1, 3, 1000]).astype(dtype)
    following = np.nextafter(values, np.array(np.inf, dtype))
    gaps = following.astype(np.float64) - values.astype(np.float64)
    assert ulps(-values, dtype, 2).tolist() == (2 * gaps).tolist()


def test_integers_and_special_values_have_no_ulps():
    assert ulps([5], np.int32, 4).tolist() == [0]
    assert ulps([np.nan, np.inf], np.float32, 4).tolist() == [0, 0]


def test_the_share_used_is_that_of_the_element_nearest_its_bound():
    with bounds_used() as shares:
        assert_within([3.0, 0.5, np.nan, 7.0], [0.0, 0.0, np.nan, 7.0], [12.0, 1.0, np.nan, 0.0])
        assert_within([], [], 1.0)
        for wrong, bound in [(3.0, 2.0), (np.nan, 2.0), (np.inf, np.inf), (1, 0)]:
            with pytest.raises(AssertionError):
                assert_within(wrong, 0.0, bound)
    assert_within(1.0, 0.0, 4.0)
    assert shares == [0.5, 1.5, np.inf, np.inf, np.inf]
