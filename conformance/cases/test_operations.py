"""Every operation of the catalog, on the samples and within the bounds of `operations/`."""

import re

import numpy as np
import pytest

from refnn.conformance import vectors
from refnn.conformance.clauses import clause, operation, read_clauses
from refnn.conformance.compare import assert_identical
from refnn.conformance.operations import recorded
from refnn.conformance.operations.bounds import truth
from refnn.conformance.operations.checks import (
    assert_right,
    check,
    check_inside_a_program,
    download,
    upload,
)
from refnn.conformance.operations.derivatives import check_derivatives, gradient_sample
from refnn.conformance.operations.makers import ordinary
from refnn.conformance.operations.oracles import consult
from refnn.conformance.operations.recipes import ANY, FLOAT
from refnn.conformance.operations.samples import Sample, draw, dtypes, groups
from refnn.ops import catalog

OPS = catalog()
FORWARD = [name for name in OPS if not name.endswith("_grad")]
PRIMITIVES = [name for name in OPS if not OPS[name].definition]

# An operation's own clause is the first that shows how its kernel is called.
CLAUSES = {
    name: each.id
    for each in reversed(read_clauses())
    if each.chapter == "operations"
    for name in re.findall(r"`(\w+)\(", each.text)
}


def case(name, *more, clauses=()):
    """Parameters for one case of an operation, marked with it and with its clause."""
    own = [CLAUSES[name.removesuffix("_grad")]]
    own += ["OP-20"] * bool(OPS[name].definition) + ["OP-25"] * name.endswith("_grad")
    marks = [operation(name), clause(*own, *clauses)]
    return pytest.param(name, *more, id="-".join([name, *more]), marks=marks)


def run(sample, backend):
    return download(sample.op.results(*upload(sample.args, backend), **sample.params), backend)


def assert_agrees(sample, backend, expected, source):
    """Hold the backend to results from outside refnn, within the sample's usual bounds."""
    truths = truth(*sample)
    with np.errstate(all="ignore"):
        truths = [t._replace(value=x.astype(t.value.dtype)) for t, x in zip(truths, expected)]
    assert_right(sample.op.name, run(sample, backend), truths, f"{sample} against {source}")


GROUP_CLAUSES = {
    "ordinary": ["OP-1", "OP-3"],
    "edges": ["OP-4"],
    "shapes": ["OP-2"],
    "strided": ["OP-2"],
    "large": ["OP-3"],
}


@pytest.mark.parametrize(
    ("name", "dtype", "group"),
    [
        case(name, dtype, group, clauses=GROUP_CLAUSES[group])
        for name in OPS
        for dtype in dtypes(name)
        for group in groups(name, dtype)
    ],
)
def test_values(name, dtype, group, backend, rng):
    for sample in draw(name, dtype, group, rng):
        check(sample, backend)


@clause("OP-5")
@pytest.mark.parametrize("name", [*map(case, OPS)])
def test_inside_a_program(name, backend, rng):
    usual, *_ = dtypes(name)
    for dtype, group in [(usual, "large"), *((dtype, "ordinary") for dtype in dtypes(name)[:4])]:
        for sample in draw(name, dtype, group, rng):
            check_inside_a_program(sample, backend)


@clause("OP-6")
@pytest.mark.parametrize("name", [*map(case, FORWARD)])
def test_against_an_oracle(name, backend, rng):
    wanted = [(dtype, "ordinary") for dtype in dtypes(name)]
    if name in PRIMITIVES:
        wanted += [(dtype, "edges") for dtype in dtypes(name)] + [(dtypes(name)[0], "shapes")]
    for dtype, group in wanted:
        for sample in draw(name, dtype, group, rng):
            assert_agrees(sample, backend, consult(sample), "its oracle")


@pytest.fixture(scope="module")
def jax_vectors():
    return vectors.load("operations")


@clause("OP-6", "OP-27")
@pytest.mark.parametrize("name", [*map(case, FORWARD)])
def test_against_jax(name, backend, jax_vectors):
    for sample, expected in recorded.read(name, jax_vectors):
        assert_agrees(sample, backend, expected, "JAX")


@clause("OP-1")
@pytest.mark.parametrize(
    "name", [case(name) for name in PRIMITIVES if name != "iota" and len(dtypes(name)) < len(ANY)]
)
def test_other_dtypes_never_reach_the_kernel(name, backend, rng):
    for dtype in set(ANY) - set(dtypes(name)):
        sample, *_ = draw(name, dtype, "ordinary", rng)
        with pytest.raises((TypeError, ValueError), match=name):
            run(sample, backend)


@clause("OP-17")
@pytest.mark.parametrize(
    "name", [case(name) for name in FORWARD if CLAUSES[name] in ("OP-16", "OP-22")]
)
def test_an_index_out_of_range_raises(name, backend, jax):
    leading = {"gather": [(3, 3)], "softmax_cross_entropy": [(2, 3)]}.get(name, [(3,), (2,)])
    floats = [np.ones(shape, np.float32) for shape in leading]
    for bad in (np.int32(3), np.int32(-4), np.int64(2**32), np.uint64(2**64 - 1)):
        args = upload([*floats, np.array([0, bad], bad.dtype)], backend)
        for function in (OPS[name].results, jax.jit(lambda *xs: OPS[name].results(*xs))):
            with pytest.raises(IndexError):
                download(function(*args), backend)


@clause("OP-19")
@operation("threefry")
def test_threefry_gives_the_known_answers(backend):
    for key, counter, words in [
        ([0, 0], 0, [0x6B200159, 0x99BA4EFE]),  # from Random123, the cipher's authors' library
        ([0, 42], [0, 1], [[1832780943, 270669613], [64467757, 2916123636]]),  # from JAX
    ]:
        args = [np.array(x, np.uint32) for x in (key, counter)]
        assert_identical(*run(Sample(OPS["threefry"], args, {}), backend), np.uint32(words))


DIFFERENTIABLE = [name for name in FORWARD if recorded.differentiable(name)]


@clause("OP-26")
@pytest.mark.parametrize("name", [*map(case, DIFFERENTIABLE)])
def test_derivatives_match_finite_differences(name):
    # A fixed seed: a difference means nothing across a kink, and no seed may land on one.
    rng = np.random.default_rng(0)
    for group, order in [("ordinary", 2), ("shapes", 1)]:
        for sample in draw(name, "float64", group, rng):
            op, args, params = sample
            if params.get("dtype", np.float64) != np.float64:
                continue
            results = lambda *xs, op=op, params=params: op.results(*xs, **params)
            check_derivatives(results, args, order, rng, str(sample))
            if len(truth(*sample)) > 1:  # the first result alone takes the way through `_grad`
                first = lambda *xs, results=results: results(*xs)[:1]
                check_derivatives(first, args, order, rng, f"the first result of {sample}")


@clause("OP-26")
@pytest.mark.parametrize("name", [*map(case, DIFFERENTIABLE)])
def test_gradients_have_their_arguments_types(name, backend, rng):
    for dtype in FLOAT:
        for sample in draw(name, dtype, "ordinary", rng):
            result = truth(*sample)[0].value
            if result.dtype.name in FLOAT:
                gradient = gradient_sample(sample, ordinary(result.shape)(rng, result.dtype))
                wanted = [(x.shape, x.dtype) for x in sample.args if x.dtype.name in FLOAT]
                assert [(g.shape, g.dtype) for g in run(gradient, backend)] == wanted, sample


@clause("OP-27")
@pytest.mark.parametrize("name", [case("nextafter"), case("bitcast")])
def test_operations_on_the_format_have_no_gradient(name, jax, jnp):
    x = jnp.array(1.0, "float32")
    args, params = ([x + 1], {}) if name == "nextafter" else ([], {"dtype": x.dtype})
    assert jax.grad(lambda x: OPS[name](x, *args, **params))(x) == 0


@clause("OP-18")
@operation("orthonormalize")
def test_orthonormalize_has_no_derivative(jax, jnp):
    with pytest.raises(NotImplementedError):
        jax.grad(lambda x: OPS["orthonormalize"](x).sum())(jnp.eye(2))
