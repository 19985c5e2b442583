"""Special functions and linear algebra, which conformance asks no backend to have kernels for."""

import importlib
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import refnn
from refnn import numpy as jnp
from refnn import ops
from refnn.backends.cupy import CupyBackend


def _primitives():
    """All that refnn defines, in whichever file."""
    root = Path(refnn.__file__).parent
    for file in root.rglob("*.py"):
        if re.search(r"\b(Primitive|Elementwise|Routine)\(", file.read_text("utf-8")):
            name = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            found = vars(importlib.import_module(name.removesuffix(".__init__"))).values()
            yield from (each for each in found if isinstance(each, ops.Primitive))
    yield from (each for each in ops.catalog().values() if each.definition is None)


PRIMITIVES = {each.name: each for each in _primitives()}
RNG = np.random.default_rng(0)


def test_every_primitive_but_one_has_a_planner():
    plain = CupyBackend(fuse=False)
    assert {"add", "linalg.det", "special.gamma"} < PRIMITIVES.keys()
    assert [name for name in PRIMITIVES if not plain.kernel(name)] == ["special.hyp1f1"]


def spread(low, high, count=400):
    return np.exp(RNG.uniform(np.log(low), np.log(high), count))


def pairs(*axes):
    return np.array([*itertools.product(*axes)], float).T


EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, -2.5, np.inf, -np.inf, np.nan]
LINE = np.r_[EDGES, spread(1e-300, 1e300), spread(1e-3, 700), RNG.uniform(-30, 30, 800)]
SHAPES, NEAR = spread(1e-8, 1e5), RNG.normal(size=400) * 4
TAILS = np.c_[
    pairs([0, 0.5, 3, -1, np.inf, np.nan], [0, 0.5, 3, -1, np.inf, np.nan]),
    [SHAPES, spread(1e-8, 1e3)],
    [SHAPES, abs(SHAPES + NEAR * SHAPES**0.5)],
    [1e8 + 0 * NEAR, 1e8 + NEAR * 2e3],
]
SLOPES = np.array([spread(0.01, 100), spread(0.01, 100)])
A, B = spread(1e-3, 1e4), spread(1e-3, 1e4)
FINITE = [0, 1, -1, 2, -2, -5, 0.5, -2.5, np.nan]

# For each function its arguments, and the least size that an error is measured against: no formula
# has all its digits beside a root.
SPECIAL = {
    **dict.fromkeys(["xlogy", "xlog1py"], (np.c_[pairs(EDGES, EDGES), [NEAR, A]], 0)),
    **dict.fromkeys(["gamma", "gammasgn", "erfc", "erfcx", "dawsn"], ([LINE], 0)),
    **dict.fromkeys(["mills", "log_ndtr", "i0", "i1", "i0e", "i1e", "exp1"], ([LINE], 0)),
    **dict.fromkeys(["gammaln", "digamma"], ([LINE], 0.01)),
    **dict.fromkeys(["expi", "spence"], ([LINE], 0)),
    **dict.fromkeys(["gammainc", "gammaincc"], (TAILS, 0)),
    **dict.fromkeys(["gammainc_slope", "gamma_quantile_slope"], (SLOPES, 0)),
    "ndtri": ([np.r_[EDGES, spread(1e-300, 1), 1 - spread(1e-15, 1), RNG.random(200)]], 0),
    "polygamma": (pairs(range(6), [*FINITE, np.inf, *A[:30], *NEAR[:30]]), 0.01),
    "zeta": (np.c_[pairs([*FINITE, 3, 2.5], FINITE), [1 + spread(1e-6, 60), A]], 0.01),
    "poch": (np.c_[pairs(FINITE, FINITE), [A / 50, NEAR], [A * 1e5, NEAR], [NEAR[::-1], NEAR]], 0),
    "betaln": (np.c_[pairs(FINITE, FINITE), [A / 100, B / 100], [A * 1e12, B / 1e3]], 1),
    "stdtr": (
        np.c_[
            pairs([0, 0.5, 3, 1e5, 1.1e5, 1e12, -1, np.inf, np.nan], [*EDGES, -30, 1e-9]),
            [SHAPES, NEAR * A],
            [A * 100, NEAR * 3],
        ],
        0,
    ),
    "betainc": (
        np.c_[
            pairs(*[[0, 2, -1, np.inf, np.nan]] * 2, [0, 0.3, 1, 2, np.nan]),
            [A, B, RNG.random(400)],
            [A, B, RNG.beta(A, B)],
        ],
        0,
    ),
}


def test_each_special_function_is_tried():
    names = {name.removeprefix("special.") for name in PRIMITIVES if name.startswith("special.")}
    assert names - SPECIAL.keys() == {"hyp1f1"}


@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_function_agrees_with_scipy(name):
    op, (args, least) = PRIMITIVES[f"special.{name}"], SPECIAL[name]
    found = op(*[jnp.asarray(x, "float64") for x in args]).numpy()
    with np.errstate(all="ignore"):
        expected = op.reference(*args)
    digits = 8 if name.endswith("slope") else 10
    tolerances = 10.0**-digits, max(least * 10.0**-digits, 1e-290)
    wrong = ~np.isclose(found, expected, *tolerances, equal_nan=True)
    assert not wrong.any(), np.transpose([*args, found, expected])[wrong][:12].tolist()


def test_special_functions_fuse_and_round_once():
    x = jnp.asarray(np.linspace(0.1, 9, 37), "bfloat16")
    gamma, i0 = PRIMITIVES["special.gamma"], PRIMITIVES["special.i0"]
    found = refnn.jit(lambda x: gamma(x) - i0(x))(x).numpy()
    with refnn.use_backend("reference"):
        assert found.tolist() == (gamma(x) - i0(x)).tolist()


STACKS = [(5, 5), (2, 3, 4, 4), (1, 1), (0, 3, 3), (2, 0, 0)]
OBLONG = [(2, 6, 3), (3, 6), (3, 0)]


def agrees(name, *args, **params):
    """Hold a routine against LAPACK. No matrix here is so ill-conditioned as to lose 3 digits."""
    op, arrays = PRIMITIVES[f"linalg.{name}"], [jnp.asarray(x, x.dtype) for x in args]
    found = refnn.device_get(op.results(*arrays, **params))
    with refnn.use_backend("reference"):
        expected = refnn.device_get(op.results(*arrays, **params))
    for ours, theirs in zip(found, expected, strict=True):
        if name in ("eigh", "svd") and ours.ndim == args[0].ndim:  # a vector's sign is free
            ours, theirs = abs(ours), abs(theirs)
        scale = np.max(abs(theirs), initial=1, where=np.isfinite(theirs))
        tolerance = 1000 * np.finfo(args[0].dtype).eps * scale
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", STACKS + OBLONG, ids=str)
def test_the_routines_agree_with_lapack(shape, dtype):
    a = np.random.default_rng(0).normal(size=shape).astype(dtype)
    agrees("lu", a)
    agrees("svdvals", a)
    agrees("svd", a, full=False)
    for complete in (False, True):
        agrees("qr", a, complete=complete)
    if shape in STACKS:
        definite = a @ a.mT + np.eye(shape[-1], dtype=dtype)
        for name in ("det", "slogdet", "cofactors"):
            agrees(name, a)
        agrees("cholesky", definite)
        agrees("eigh", definite, lower=False)
        for triangle in (None, "lower", "upper"):
            agrees("solve", a[..., :2], definite, triangle=triangle)


def test_a_bad_matrix_spoils_only_itself():
    good = np.float32([[4, 1, 0], [1, 3, 1], [0, 1, 2]])
    singular = np.float32([[1, 2, 3], [2, 4, 6], [0, 0, 0]])
    for name in ("lu", "det", "slogdet", "cofactors"):
        agrees(name, np.stack([singular, good, good * 0]))
    agrees("cholesky", np.stack([good - 2 * np.eye(3, dtype=np.float32), good, good * 0]))
    spoilt = np.stack([good * np.nan, good, good + np.inf])
    agrees("svd", spoilt, full=True)
    agrees("eigh", spoilt, lower=True)
    assert np.isnan(jnp.linalg.slogdet(spoilt[:2]).logabsdet).tolist() == [True, False]


def test_a_determinant_whose_factors_overflow():
    a = jnp.asarray(np.diag([2.0**900, 2.0**900, -(2.0**-1000), 2.0**-799]), "float64")
    assert float(jnp.linalg.det(a)) == -2


def test_a_pivot_that_a_whole_block_looks_for():
    a = RNG.normal(size=(2, 700, 3))
    a[0, [650, 300], 0] = 9, -9  # the first of equals wins
    agrees("lu", a)
    packed, swaps = scipy.linalg.lu_factor(a[0])
    order = PRIMITIVES["linalg.row_order"](jnp.asarray(swaps), rows=700).numpy()
    np.testing.assert_allclose(
        (np.tril(packed, -1) + np.eye(700, 3)) @ np.triu(packed[:3]), a[0, order]
    )
    with pytest.raises(IndexError, match="index 300"):
        PRIMITIVES["linalg.row_order"](jnp.asarray(swaps), rows=5).numpy()
