"""Random indices and subscripts against NumPy, and what the conformance cases leave out."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import refnn
from refnn import numpy as jnp
from refnn.conformance.compare import assert_identical
from refnn.ops.products import STAND_IN

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


@st.composite
def indexed_arrays(draw):
    """An array, and a valid index of every kind of entry."""
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, max_side=4))
    entries = []
    for size in shape:
        positions = st.integers(-size, size - 1)
        # A mask with one true element broadcasts with any other array.
        masks = positions.map(lambda i, size=size: np.arange(size) == i % size)
        arrays = hnp.arrays(int, st.sampled_from([(), (2,), (3, 1), (1, 2)]), elements=positions)
        entries.append(draw(positions | st.slices(size) | arrays | masks))
    start = draw(st.integers(0, len(entries)))
    skipped = draw(st.none() | st.integers(0, 2))
    entries[start : None if skipped is None else start + skipped] = [] if skipped is None else [...]
    for extra in draw(st.lists(st.sampled_from([None, True]), max_size=2)):
        entries.insert(draw(st.integers(0, len(entries))), extra)
    return numbered(shape), tuple(entries)


@quick
@given(indexed_arrays())
def test_indexing_agrees_with_numpy(case):
    x, index = case
    a, read = jnp.asarray(x), x[index]
    assert_identical(a[index], read)
    assert_identical(a.at[index].get(mode="fill"), read)

    # The elements are their own positions, so `read` says where each update lands.
    values = numbered(read.shape) + 1
    sums = np.bincount(read.astype(int).ravel(), values.ravel(), x.size).astype(np.float32)
    assert_identical(a.at[index].add(values), x + sums.reshape(x.shape))
    assert_identical(refnn.grad(lambda a: (a[index] * values).sum())(a), sums.reshape(x.shape))


@st.composite
def einsum_arguments(draw):
    sizes = {label: draw(st.integers(0, 3)) for label in "abcD"}
    texts = draw(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=4))
    stacks = draw(hnp.mutually_broadcastable_shapes(num_shapes=len(texts), max_dims=2, max_side=2))
    operands = [
        numbered((*stack, *[sizes[label] for label in text])) % 5 - 2
        for stack, text in zip(stacks.input_shapes, texts)
    ]
    used = draw(st.permutations(sorted(set("".join(texts)))))
    output = draw(st.just("") | st.integers(0, 4).map(lambda n: f"->{''.join(used[:n])}..."))
    return ",".join("..." + text for text in texts) + output, *operands


@quick
@given(einsum_arguments())
def test_einsum_agrees_with_numpy(arguments):
    assert_identical(jnp.einsum(*arguments), np.einsum(*arguments))


def operations(function, *args):
    return [line.op.name for line in refnn.make_program(function)(*args).equations]


def test_what_changes_nothing_runs_nothing():
    def unchanged(x):
        return jnp.broadcast_to(x[:, ...].reshape(2, -1).transpose(0, 1).astype("float32"), (2, 3))

    assert operations(unchanged, jnp.ones((2, 3))) == []


def test_a_stack_times_a_matrix_is_one_flat_product():
    x, w = jnp.ones((2, 3, 4)), jnp.ones((4, 5))
    assert operations(jnp.matmul, x, w) == ["reshape", "matmul", "reshape"]


@pytest.mark.parametrize(
    "make",
    [jnp.asarray, jnp.clip, jnp.sum, jnp.abs, lambda n: jnp.full((), n, "int32"), jnp.ones_like],
)
def test_shared_constants_are_never_results(make):
    assert make(2) is not make(2)


def test_full_like_takes_a_description():
    like = refnn.ShapeDtypeStruct((2,), "uint8")
    assert_identical(jnp.full_like(like, 255), np.array([255, 255], np.uint8))


def test_narrowing_a_list_or_a_range_of_values_is_checked():
    for make in (lambda: jnp.array([np.array([2**40])]), lambda: jnp.arange(2**40, 2**40 + 2)):
        with pytest.raises(OverflowError, match="doesn't fit in int32"):
            make()


def test_the_less_usual_functions_are_imported_on_first_use():
    script = (
        "import sys, refnn; refnn.Linear, refnn.lax.select, refnn.random.normal\n"
        "late = {'refnn.numpy.extras', 'refnn.numpy.linalg', 'refnn.ops.special', 'scipy'}\n"
        "assert not late & sys.modules.keys()\n"
        "from refnn.numpy import *\n"
        "assert tan(0) == 0 and 'gamma' in dir(refnn.random) and not hasattr(refnn.lax, 'tangent')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_device_is_a_backend():
    there = refnn.backends.get("reference")
    x = jnp.arange(3.0, device="reference")
    assert x.device is there is jnp.ones(1).to_device(there).device and (x + 1).device is not there
    assert refnn.grad(lambda x: x.to_device("cpu").sum())(x).tolist() == [1, 1, 1]


def test_a_policy_sees_no_product_within_linear_algebra():
    def loss(a):
        return jnp.linalg.pinv(a).sum() + jnp.linalg.cholesky(a).sum() + jnp.linalg.inv(a).sum()

    with STAND_IN.set(lambda *args: pytest.fail("A product was handed to the policy.")):
        assert refnn.grad(loss)(jnp.ones((1, 1))).item() == -1 + 0.5 - 1


def test_bfloat16_is_imported_on_first_use():
    script = (
        "import sys; from refnn import numpy as jnp\n"
        "x = (jnp.ones(2) * 2 + jnp.arange(2)).mean(); jnp.finfo(x.dtype)\n"
        "assert jnp.issubdtype(x.dtype, jnp.floating) and jnp.float32 != jnp.bfloat16\n"
        "assert 'ml_dtypes' not in sys.modules\n"
        "assert jnp.dtype('bfloat16').itemsize == 2"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: x + jnp.asarray(None), TypeError, "Expected an array or a number"),
        (lambda x: jnp.array([x, x[0]]), ValueError, "must have one shape"),
        (lambda x: x.astype(int) + 2**40, OverflowError, "wider dtype"),
        (lambda x: x[5], IndexError, 'mode="clip"'),
        (lambda x: x[x], TypeError, r"astype\(int\)"),
        (lambda x: jnp.take(x, x), ValueError, r"astype\(int\)"),
        (lambda x: x.at[0].get(mode="nearest"), ValueError, "The mode must be"),
        (refnn.jit(lambda x: x[x > 0]), IndexError, r"where\(mask, x, y\)"),
        (lambda x: jnp.concatenate([x[0, 0], x[0, 0]]), TypeError, "use `stack`"),
        (lambda x: x @ 2, ValueError, r"use `\*`"),
        (lambda x: x.max(where=x > 0), ValueError, "needs `initial`"),
        (lambda x: x.sum(where=x), ValueError, "must be boolean"),
        (lambda x: jnp.einsum("ij,ij", x, x.T), ValueError, "'i' has the sizes 2 and 3"),
        (lambda x: jnp.einsum("ii", x[:1]), ValueError, "no diagonal"),
        (lambda x: jnp.einsum("ij->k", x), ValueError, "the result's labels"),
        (jnp.linalg.inv, ValueError, "Expected a square matrix"),
        (lambda x: jnp.linalg.solve(x @ x.T, x[0]), ValueError, "a row for each equation"),
        (refnn.grad(lambda x: jnp.linalg.svd(x).S[0]), NotImplementedError, "full_matrices=False"),
        (lambda x: jnp.put(x, 0, 1), ValueError, "inplace=False"),
        (lambda x: jnp.choose(x.astype(int), [x]), ValueError, 'mode="clip"'),
        (lambda x: jnp.vectorize(jnp.dot, signature="(n),(n)->()")(x, x.T), ValueError, "end in"),
        (lambda x: jnp.from_dlpack(x.numpy(), copy=False), BufferError, "Allow a `copy`"),
        (lambda x: jnp.complex64(x), TypeError, "Arrays can't hold complex64"),
        (lambda x: x.view("float64"), ValueError, "whole number of float64"),
        (lambda x: refnn.image.resize(x, (4,), "linear"), ValueError, "a size for every axis"),
        (refnn.jit(lambda x: refnn.nn.segment_sum(x, x.argmax(1))), TypeError, "`num_segments`"),
    ],
)
def test_errors_name_the_cause(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(jnp.ones((2, 3)))


def test_remainders_and_divisors_of_every_pair_of_bytes():
    x, y = np.meshgrid(*[np.arange(-128, 128, dtype=np.int8)] * 2)
    assert_identical(jnp.gcd(x, y), np.gcd(x, y))
    x, y = x[y != 0], y[y != 0]
    assert_identical(jnp.fmod(x, y), np.fmod(x, y))
    assert_identical(refnn.lax.div(x, y), np.trunc(x / y).astype(int).astype(np.int8))


@pytest.mark.parametrize(
    "formula",
    [
        lambda np, u: np.trapezoid(np.ones(3), u),
        lambda np, u: np.gradient(np.arange(3.0), u),
        lambda np, u: np.polysub(np.ones(2), u),
        lambda np, u: np.lcm((u + 126).astype("int8"), np.ones(3, "int32")),
        lambda np, u: np.bincount(u * 0, u > 0),
        lambda np, u: np.trapezoid(np.arange(6).reshape(3, 2), dx=u[:2, None], axis=0),
    ],
)
def test_narrow_integers_do_not_wrap_on_the_way_to_a_wider_result(formula):
    u = np.uint8([200, 2, 1])
    np.testing.assert_allclose(formula(jnp, u), formula(np, u.astype(int)), rtol=1e-6)


def test_lax_turns_no_integer_array_into_floats():
    x, lax = jnp.array([2**24 + 1, 2]), refnn.lax
    assert lax.reduce(x, 0.0, lax.add, [0]).item() == 2**24 + 3
    assert lax.reduce_window(x, -np.inf, lax.max, [2], [1], "SAME").tolist() == [2**24 + 1, 2]
    assert lax.reduce(x < 0, -np.inf, lax.max, [0]).item() is False
    for call in (lambda: lax.pad(x, 1.5, [(1, 0, 0)]), lambda: lax.reduce(x, 0.5, lax.add, [0])):
        with pytest.raises(TypeError, match="promotes nothing"):
            call()


@pytest.mark.parametrize("replace", [True, False])
def test_choice_refuses_a_nan_among_the_weights(replace):
    with pytest.raises(ValueError, match="NaN"):
        refnn.random.choice(refnn.random.PRNGKey(0), 3, (2,), replace, [0.5, np.nan, 0.5])


@pytest.mark.parametrize("df", [5.0, 1e6])
def test_students_cdf_near_zero_and_with_many_degrees_of_freedom(df):
    x, t = np.float32([-4, -1e-4, 0, 1e-4, 0.1]), refnn.scipy.stats.t
    np.testing.assert_allclose(t.cdf(x, df), scipy.stats.t.cdf(x, df), rtol=1e-6)
    slopes = refnn.grad(lambda x: t.cdf(x, df).sum())(x)
    np.testing.assert_allclose(slopes, scipy.stats.t.pdf(x, df), rtol=1e-5)


def test_functions_made_from_a_table_or_a_neighbour_have_their_parameters():
    assert refnn.lax.clamp(max=3, x=jnp.array([-1, 5]), min=0).tolist() == [0, 3]
    assert refnn.scipy.special.xlogy(y=np.e, x=2).item() == pytest.approx(2)
    assert jnp.nanmax([[1, np.nan], [np.nan] * 2], 1, None, True, 0).tolist() == [[1], [0]]
    with pytest.raises(TypeError, match="'y'"):
        refnn.lax.add(1)


@pytest.mark.parametrize(
    ("odd", "slope"),
    [
        *[(getattr(jnp, name), 1) for name in ["arcsin", "arcsinh", "arctanh", "sinh", "tan"]],
        (jnp.cbrt, np.inf),
        (jnp.trunc, 0),
        (lambda x: jnp.fmod(x, -2), 1),
        (refnn.scipy.special.i1, 0.5),
        (refnn.scipy.special.i1e, 0.5),
    ],
)
def test_an_odd_function_keeps_the_sign_of_zero_and_has_one_slope_there(odd, slope):
    zeros = jnp.array([-0.0, 0.0])
    assert np.signbit(odd(zeros).numpy()).tolist() == [True, False]
    assert refnn.vmap(refnn.grad(odd))(zeros).tolist() == [slope, slope]


@pytest.mark.parametrize("index", [np.uint8([3, 200]), np.int8([3, -128])], ids=str)
def test_narrow_indices_into_a_long_axis(index):
    x, places = np.arange(300, dtype="int32"), index.astype(int) % 300
    assert [i.tolist() for i in jnp.unravel_index(index, (1, 300))] == [[0, 0], [*places]]
    assert refnn.lax.index_take(x, [index], [0]).tolist() == [*places]
    assert jnp.ravel_multi_index([index], [300], "wrap").tolist() == [*places]
    assert_identical(jnp.insert(x, index, -1), np.insert(x, places, -1))
    assert jnp.unravel_index(index, (20, 15))[0].dtype == index.dtype
