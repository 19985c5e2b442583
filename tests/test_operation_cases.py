"""The operation cases cover the catalog, and catch the faults that they are there to catch."""

import functools
import re

import numpy as np
import pytest

import refnn
from refnn import backends, conformance, ops
from refnn.backends.reference.windows import offsets
from refnn.conformance.clauses import read_clauses
from refnn.conformance.operations import recorded
from refnn.conformance.operations.batching import check_batching
from refnn.conformance.operations.bounds import truth
from refnn.conformance.operations.checks import check, check_inside_a_program, download, upload
from refnn.conformance.operations.derivatives import check_derivatives
from refnn.conformance.operations.oracles import consult
from refnn.conformance.operations.oracles.structural import threefry_block
from refnn.conformance.operations.recipes import RECIPES, source
from refnn.conformance.operations.samples import draw, dtypes
from refnn.core.operation import Primitive, each

OPS = ops.catalog()
REFERENCE = backends.get("reference")


class Faulty(backends.Backend):
    """The reference, with some kernels replaced."""

    name = "faulty"

    def __init__(self, **kernels):
        self.kernels = kernels

    def kernel(self, op):
        return self.kernels.get(op) or REFERENCE.kernel(op)


def right(name, *buffers, **params):
    with refnn.use_backend(REFERENCE):
        return download(OPS[name].results(*upload(buffers, REFERENCE), **params), REFERENCE)


def slightly_wrong(x):
    """Floats 0.1% too large, and anything else with its last bit flipped."""
    if x.dtype.kind in "biu":
        return x ^ x.dtype.type(1)
    return (x.astype(np.float64) * 1.001).astype(x.dtype)


def samples(name, dtype="float32", group="ordinary"):
    return draw(name, dtype, group, np.random.default_rng(0))


def run_checks(name, kernel, dtype="float32", group="ordinary", check=check):
    backend = Faulty(**{name: kernel})
    with refnn.use_backend(backend):
        for sample in samples(name, dtype, group):
            check(sample, backend)


def test_every_operation_has_a_recipe():
    assert set(map(source, OPS)) == set(RECIPES)
    assert [name for name, recipe in RECIPES.items() if not all(recipe)] == []


def test_the_spec_describes_every_operation():
    text = " ".join(clause.text for clause in read_clauses() if clause.chapter == "operations")
    assert set(OPS) - set(re.findall(r"`(\w+)[(`]", text)) == set()


@pytest.mark.parametrize("name", OPS)
def test_any_one_result_that_is_slightly_wrong_is_caught(name):
    for dtype in dtypes(name)[:2]:  # float32 and float64, for an operation that takes floats
        count = len(truth(*samples(name, dtype)[0]))
        for spoiled in range(count):

            def kernel(*buffers, spoiled=spoiled, **params):
                results = right(name, *buffers, **params)
                results[spoiled] = slightly_wrong(results[spoiled])
                return tuple(results) if len(results) > 1 else results[0]

            with pytest.raises(AssertionError, match=rf"(?s){name}\(.*out of bounds"):
                run_checks(name, kernel, dtype)


@pytest.mark.parametrize("name", [name for name in OPS if not OPS[name].definition])
def test_the_oracles_owe_nothing_to_the_reference(name, monkeypatch):
    sample, *_ = samples(name, dtypes(name)[0])
    expected = consult(sample)
    monkeypatch.setattr(REFERENCE, "kernel", lambda op: pytest.fail(f"{op} ran"))
    np.testing.assert_array_equal(consult(sample), expected)


def test_a_wrong_reference_does_not_pass_by_being_its_own_truth(monkeypatch):
    tanh = REFERENCE.kernel("tanh")
    monkeypatch.setitem(REFERENCE._kernels, "tanh", lambda x: slightly_wrong(tanh(x)))
    report = conformance.run("reference", k="test_operations.py and against and tanh")
    assert [case.outcome for case in report.cases] == ["failed", "failed"]


def sum_in_its_own_dtype(x, axes, keepdims):
    return np.add.reduce(x, axes, x.dtype, keepdims=keepdims)


def batch_norm_by_squares(x, scale, offset, eps):
    y, mean, _ = right("batch_norm", x, scale, offset, eps=eps)
    return y, mean, (x * x).mean(0) - mean * mean


def softmax_without_a_shift(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def scatter_add_of_the_last(x, updates, *indices):
    result = x.copy()
    result[indices] += updates
    return result


def negative_in_place(x):
    return np.negative(x, out=x)


def exp_of_the_first_block(x):
    return np.where(np.arange(x.size).reshape(x.shape) < 2**16, np.exp(x), x)


def conv_with_a_flipped_kernel(x, w, **params):
    return right("conv", x, np.flip(w, range(w.ndim - 2)), **params)[0]


def sum_pool_in_its_own_dtype(x, window, strides):
    places = ops.windows.positions(x.shape, window, strides)
    return functools.reduce(np.add, [x[at] for _, at in offsets(window, places, strides)])


def max_pool_grad_to_all_ties(g, x, y, window, strides):
    result = np.zeros_like(x)
    for _, at in offsets(window, y.shape, strides):
        result[at] += np.where(x[at] == y, g, 0)
    return result


def max_pool_grad_by_multiplying(g, x, y, window, strides):
    result, free = np.zeros_like(x), np.ones(y.shape, bool)
    for _, at in offsets(window, y.shape, strides):
        result[at] += g * (free & (x[at] == y))
        free &= x[at] != y
    return result


def attention_grad_that_forgets_the_mask(g, q, k, v, mask, y, weights, scale):
    slopes = g @ v.swapaxes(2, 3)
    logits = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) * scale
    return logits @ k, logits.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ g


def dropout_that_rounds_its_threshold_down(x, key, rate):
    y, _ = right("dropout", x, key, rate=rate)
    return y, right("dropout", x, key, rate=1 - (1 - rate) // 2**-23 * 2**-23)[1]


FAULTS = {
    "a flipped kernel": ("conv", conv_with_a_flipped_kernel, "int8", "ordinary"),
    "a 16-bit window sum": ("sum_pool", sum_pool_in_its_own_dtype, "float16", "large"),
    "a gradient for each tie": ("max_pool_grad", max_pool_grad_to_all_ties, "float32", "edges"),
    "zero times infinity": ("max_pool_grad", max_pool_grad_by_multiplying, "float32", "edges"),
    "a blind query": ("attention_grad", attention_grad_that_forgets_the_mask, "float32", "edges"),
    "a draw on the line": ("dropout", dropout_that_rounds_its_threshold_down, "float32", "edges"),
    "a 16-bit accumulator": ("sum", sum_in_its_own_dtype, "bfloat16", "large"),
    "a variance that cancels": ("batch_norm", batch_norm_by_squares, "float32", "edges"),
    "an exponential that overflows": ("softmax", softmax_without_a_shift, "float32", "edges"),
    "a lost duplicate": ("scatter_add", scatter_add_of_the_last, "int32", "ordinary"),
    "a changed argument": ("negative", negative_in_place, "float32", "ordinary"),
    "a forgotten block": ("exp", exp_of_the_first_block, "float32", "large"),
    "a lost negative zero": ("negative", lambda x: 0 - x, "float32", "edges"),
    "an ignored NaN": ("maximum", np.fmax, "float16", "edges"),
    "halves rounded up": ("round", lambda x: np.floor(x + 0.5), "float32", "edges"),
    "a reciprocal": ("divide", lambda x, y: x * (1 / y), "float32", "ordinary"),
    "a widened result": ("exp", lambda x: np.exp(np.float64(x)), "float32", "ordinary"),
    "float32 for float64": ("exp", lambda x: np.float64(np.exp(np.float32(x))), "float64", "large"),
    "a cast that wraps": ("cast", lambda x, dtype: x.astype(dtype), "float32", "edges"),
    "ignored strides": ("abs", lambda x: abs(x.ravel("K")).reshape(x.shape), "int32", "strided"),
    "a 0-d array made 1-d": ("abs", lambda x: np.atleast_1d(abs(x)), "uint8", "shapes"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_classic_fault_is_caught(fault):
    name, kernel, dtype, group = FAULTS[fault]
    with pytest.raises(AssertionError, match=name), np.errstate(all="ignore"):
        run_checks(name, kernel, dtype, group)


def test_a_buffer_that_keeps_the_last_run_is_caught():
    total = np.zeros((5, 7), np.float32)
    with pytest.raises(AssertionError, match="between other calls"):
        kernel = lambda x: np.maximum(total, abs(x), out=total)
        run_checks("abs", kernel, check=check_inside_a_program)


def test_the_worst_order_of_summation_is_within_the_bound():
    # Each small term is lost whole, which is the most that one rounding can lose.
    terms = np.float32([1] + [2**-24] * 1000)
    ((value, bound),) = truth(OPS["sum"], [terms], {"axes": (0,), "keepdims": False})
    assert bound / 3 < value - np.cumsum(terms)[-1] <= bound


def test_a_flushed_result_is_allowed_except_in_float16():
    for dtype, allowed in [(np.float32, True), (np.float16, False)]:
        args = [np.array(np.finfo(dtype).tiny, dtype), np.array(0.25, dtype)]
        ((value, bound),) = truth(OPS["multiply"], args, {})
        assert value > 0
        assert (value <= bound) == allowed


def test_the_truth_of_a_composite_overflows_where_its_definition_does():
    args = [np.array(x, np.float32) for x in (1e30, 0, 0, 0.1, 0.001)]
    params = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "eps_root": 0.0}
    direction, _, nu = truth(OPS["adam_update"], args, params)
    assert (direction.value, nu.value) == (0, np.inf)


def test_the_cipher_oracle_gives_random123s_known_answers():
    ones = (0xFFFFFFFF, 0xFFFFFFFF)
    assert threefry_block((0, 0), (0, 0)) == (0x6B200159, 0x99BA4EFE)
    assert threefry_block(ones, ones) == (0x1CB996FC, 0xBB002BE7)
    key, block = (0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3)
    assert threefry_block(key, block) == (0xC4923A9C, 0x483DF7A0)


@pytest.mark.parametrize(
    ("rule", "wrong_from_order"),
    [
        (lambda g, y, x: g * y * 1.00001, 1),
        (lambda g, y, x: g * refnn.lax.stop_gradient(y), 2),
    ],
)
def test_a_wrong_derivative_rule_is_caught_at_its_order(rule, wrong_from_order):
    exp = Primitive("exp", lambda x: x, each(rule))
    args, rng = samples("exp", "float64")[0].args, np.random.default_rng(0)
    if wrong_from_order > 1:
        check_derivatives(exp.results, args, wrong_from_order - 1, rng, "exp")
    with pytest.raises(AssertionError, match="exp, by argument 0"):
        check_derivatives(exp.results, args, wrong_from_order, rng, "exp")


@pytest.mark.parametrize(
    "rule",
    [
        lambda mapped, x, y: ops.subtract(x, y)[::-1],
        lambda mapped, x, y: x - y if mapped[0] else y - x,
        lambda mapped, x, y: (x - y).squeeze(),
        lambda mapped, x, y: x - y if x.size else x.reshape(0),
    ],
    ids=["rows reversed", "only for a shared x", "only for one row", "only for no rows"],
)
def test_a_wrong_batching_rule_is_caught(rule, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [draw("subtract", "float32", "ordinary", rng)[0] for _ in range(3)]
    monkeypatch.setattr(ops.subtract, "batch", rule)
    with pytest.raises(AssertionError, match="subtract.*rows"), refnn.use_backend(REFERENCE):
        check_batching(rows, [0, 1, 3], REFERENCE)


def test_a_sample_without_a_recording_says_how_to_record_it():
    with pytest.raises(LookupError, match="recording.operations"):
        next(recorded.read("tanh", {}))
