"""Which dtype a mixture gives."""

import math
import operator

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within, ulps

# The dtype of `row + column` in JAX 0.10.2, in 64-bit mode. "int" and "float" are weak.
TABLE = """
+     b     u8    u16   u32   u64   i8    i16   i32   i64   bf16  f16   f32   f64   int   float
b     b     u8    u16   u32   u64   i8    i16   i32   i64   bf16  f16   f32   f64   int   float
u8    u8    u8    u16   u32   u64   i16   i16   i32   i64   bf16  f16   f32   f64   u8    float
u16   u16   u16   u16   u32   u64   i32   i32   i32   i64   bf16  f16   f32   f64   u16   float
u32   u32   u32   u32   u32   u64   i64   i64   i64   i64   bf16  f16   f32   f64   u32   float
u64   u64   u64   u64   u64   u64   float float float float bf16  f16   f32   f64   u64   float
i8    i8    i16   i32   i64   float i8    i16   i32   i64   bf16  f16   f32   f64   i8    float
i16   i16   i16   i32   i64   float i16   i16   i32   i64   bf16  f16   f32   f64   i16   float
i32   i32   i32   i32   i64   float i32   i32   i32   i64   bf16  f16   f32   f64   i32   float
i64   i64   i64   i64   i64   float i64   i64   i64   i64   bf16  f16   f32   f64   i64   float
bf16  bf16  bf16  bf16  bf16  bf16  bf16  bf16  bf16  bf16  bf16  f32   f32   f64   bf16  bf16
f16   f16   f16   f16   f16   f16   f16   f16   f16   f16   f32   f16   f32   f64   f16   f16
f32   f32   f32   f32   f32   f32   f32   f32   f32   f32   f32   f32   f32   f64   f32   f32
f64   f64   f64   f64   f64   f64   f64   f64   f64   f64   f64   f64   f64   f64   f64   f64
int   int   u8    u16   u32   u64   i8    i16   i32   i64   bf16  f16   f32   f64   int   float
float float float float float float float float float float bf16  f16   f32   f64   float float
"""
(_, *COLUMNS), *ROWS = [line.split() for line in TABLE.strip().splitlines()]
WORDS = {"b": "bool", "u": "uint", "i": "int", "f": "float", "bf": "bfloat"}


def dtype_name(entry, weak_bits):
    if entry in ("int", "float"):
        return f"{entry}{weak_bits}"
    kind = entry.rstrip("0123456789")
    return WORDS[kind] + entry[len(kind) :]


def operand(jnp, entry):
    return {"int": 1, "float": 1.0}.get(entry) or jnp.ones(2, dtype_name(entry, None))


def is_weak(jnp, x):
    """Only a weak number of 32 bits or more gives way to an 8-bit integer or a 16-bit float."""
    partner = jnp.ones((), "float16" if jnp.issubdtype(x.dtype, jnp.floating) else "int8")
    return x.dtype.itemsize >= 4 and (x + partner).dtype == partner.dtype


@clause("PROM-1")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_table(jax, jnp, row):
    with jax.enable_x64(True):
        for column, expected in zip(COLUMNS, row[1:], strict=True):
            x, y = operand(jnp, row[0]), operand(jnp, column)
            total = jnp.add(x, y)
            assert total.dtype.name == jnp.result_type(x, y).name == dtype_name(expected, 64)
            assert is_weak(jnp, total) == (expected in ("int", "float")), column


@clause("PROM-1")
def test_promote_types(jnp):
    assert jnp.promote_types(jnp.bfloat16, jnp.float16) == np.float32
    assert jnp.promote_types("int32", np.float16) == np.float16
    assert jnp.promote_types(int, "uint8") == np.uint8
    assert jnp.result_type("int8", "uint8", "uint16") == np.int32


@clause("PROM-2")
def test_weakness_lasts(jax, jnp):
    scale = jnp.asarray(2.0)
    for x in (scale, scale * 3, jnp.sqrt(2), jnp.full((2,), 1.0), jnp.ones(2, "int32") * 0.5):
        assert x.dtype == np.float32
        assert is_weak(jnp, x)
    assert jax.jit(lambda s: s * jnp.ones(2, "float16"))(2.0).dtype == np.float16


@clause("PROM-3")
def test_weakness_ends(jnp):
    scale = jnp.asarray(2.0)
    named = [scale.astype("float32"), jnp.asarray(2.0, "float32"), jnp.float32(2)]
    for x in (*named, jnp.asarray(np.float64(2)), jnp.array([2.0]), scale.sum(), scale.max()):
        assert (x * jnp.ones((), "float16")).dtype == np.float32


@clause("PROM-4")
def test_table_in_32_bits(jnp):
    for first, *results in ROWS:
        for second, expected in zip(COLUMNS, results, strict=True):
            if "64" not in first + second:
                total = jnp.add(operand(jnp, first), operand(jnp, second))
                assert total.dtype.name == dtype_name(expected, 32).replace("64", "32")


@clause("PROM-5")
def test_64_bits_spread(jnp):
    assert (jnp.ones(2, "float64") + jnp.ones(2)).dtype == np.float64
    assert (jnp.ones(2, "int64") + jnp.ones(2, "uint32")).sum().dtype == np.int64
    assert_identical(jnp.ones(1, "float64") * 0.1, np.array([0.1]))


@clause("PROM-6")
def test_scalars_go_straight_to_the_dtype(jax, jnp):
    with jax.enable_x64(True):
        assert_identical(jnp.ones(1) * 0.1, np.array([0.1]))
    with pytest.raises(OverflowError):
        jnp.zeros(1, "uint8") + (-1)
    with pytest.raises(OverflowError):
        jnp.zeros(1, "int32") + 2**40


@clause("PROM-6")
def test_equal_scalars_are_not_confused(jnp):
    one = jnp.ones(())
    assert [float(one / zero) for zero in (0.0, -0.0, 0)] == [math.inf, -math.inf, math.inf]
    yes = jnp.asarray(True)
    assert [(yes * x).dtype.name for x in (True, 1, 1.0)] == ["bool", "int32", "float32"]


@clause("PROM-7")
def test_large_python_ints(jnp):
    assert int(jnp.uint32(0xDEADBEEF) & 0xFFFF0000) == 0xDEAD0000
    assert float(jnp.ones(()) * 2**40) == 2.0**40


@clause("PROM-8")
@pytest.mark.parametrize(
    ("given", "expected"),
    [("bool", "float32"), ("uint8", "float32"), ("int64", "float64"), ("bfloat16", "bfloat16")],
)
def test_floats_where_needed(jax, jnp, given, expected):
    with jax.enable_x64(True):
        x = jnp.ones(2, given)
        for result in (x / x, jnp.sqrt(x), jnp.exp(x), jnp.mean(x), jnp.std(x)):
            assert result.dtype.name == expected


@clause("PROM-9")
def test_sums_widen(jax, jnp):
    x = jnp.full(3, 100, "uint8")
    assert_identical(x.sum(), np.uint32(300))
    assert_identical(x.prod(), np.uint32(1_000_000))
    assert_identical((x > 0).sum(), np.int32(3))
    assert_identical((x > 0).cumsum(), np.array([1, 2, 3], np.int32))
    assert_identical(x.cumsum(), np.uint32([100, 200, 300]))
    assert_identical(x.cumprod(), np.uint32([100, 10_000, 1_000_000]))
    assert_identical(x @ x, np.uint8(30_000 % 256))
    assert x.max().dtype == jnp.sum(x, promote_integers=False).dtype == np.uint8
    with jax.enable_x64(True):
        assert x.astype("int32").sum().dtype == np.int64


@clause("PROM-10")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "formula",
    [
        "xp.sum(x, axis=0)",
        "xp.mean(x * 64, axis=0)",  # the sum alone would overflow float16
        "xp.var(x, axis=0)",
        "xp.std(x, axis=0)",
        "xp.prod(x[:8], axis=0)",
        "xp.cumsum(x, axis=0)",
        "x.T @ x",
        "xp.einsum('ij,ij,ik->jk', x, x, x)",
        "xp.logaddexp(-x[:, 0], -x[:, 1])",
    ],
)
def test_16_bit_floats_round_once(jnp, rng, dtype, formula):
    x = jnp.asarray(rng.uniform(1, 2, (4096, 3)), dtype)
    actual = eval(formula, {"xp": jnp, "x": x})
    exact = eval(formula, {"xp": np, "x": np.asarray(x).astype(np.float64)})
    assert actual.dtype == x.dtype
    # Half an ulp for the last rounding, and at worst one of float32's for each term.
    assert_within(actual, exact, ulps(exact, x.dtype, 0.5) + ulps(exact, np.float32, len(x)))


@clause("PROM-11")
def test_names_of_dtypes(jnp):
    assert jnp.float32 == np.float32 == jnp.dtype(jnp.float32) != jnp.float16
    assert {np.int8: "found"}[jnp.int8] == "found"
    assert np.zeros(1, jnp.bool_).dtype == bool
    assert_identical(jnp.uint8([1, 2]), np.array([1, 2], np.uint8))
    assert isinstance(jnp.bfloat16(1), jnp.ndarray)
    assert isinstance(jnp.dtype("bfloat16"), jnp.dtype)
    assert float(jnp.finfo(jnp.bfloat16).eps) == 2**-7
    assert (jnp.finfo(jnp.float16).max, jnp.iinfo(jnp.int16).min) == (65504, -32768)
    assert jnp.issubdtype(jnp.bfloat16, jnp.floating)
    assert jnp.issubdtype(jnp.uint8, jnp.integer)
    assert not jnp.issubdtype(jnp.bfloat16, jnp.integer)
    assert not jnp.issubdtype(jnp.bool_, jnp.integer)


COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


@clause("PROM-12")
@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "uint8", "int32", "uint32", "uint64", "float16", "bfloat16", "float32"],
)
def test_comparisons_with_python_ints_are_exact(jax, jnp, dtype):
    x = jnp.asarray(np.array([0, 1, 200, 256, 2048, 2**24, -1], np.float32)).astype(dtype)
    for compare in COMPARISONS:
        both = lambda x, n, compare=compare: [compare(x, n), compare(n, x)]
        jitted = jax.jit(both)
        for n in (-1, 200, 256, 257, 2049, 70_000, 2**24 + 1, -(2**31), 2**40, -(2**70)):
            expected = np.transpose([both(value, n) for value in x.tolist()])
            for run in [both, jitted] if -(2**31) <= n < 2**31 else [both]:
                assert_identical(np.stack(run(x, n)), expected, f"{compare.__name__} with {n}")


@clause("PROM-12")
@pytest.mark.parametrize("bits", [32, 64])
def test_signed_and_unsigned_compare_by_value(jax, jnp, bits):
    unsigned, signed = [0, 2 ** (bits - 1) - 2, 2**bits - 1], [-1, 0, 2 ** (bits - 1) - 1]
    with jax.enable_x64(bits == 64):
        x, y = jnp.array(unsigned, f"uint{bits}"), jnp.array(signed, f"int{bits}")
        for compare in COMPARISONS:
            expected = [[compare(a, b) for b in signed] for a in unsigned]
            assert compare(x[:, None], y).tolist() == expected


@clause("PROM-6")
@pytest.mark.parametrize(
    "formula",
    [
        "x + n",
        "n - x",
        "x * n",
        "x // n",
        "x % n",
        "x & n",
        "jnp.maximum(x, n)",
        "jnp.where(x > 3, x, n)",
        "jnp.clip(x, n, n)",
        "jnp.full(2, n, x.dtype)",
        "jnp.full_like(x, n)",
        "jnp.asarray(n, x.dtype)",
        "jnp.array([x[0], n])",
        "jnp.stack([x[0], n])",
        "jnp.pad(x, 1, constant_values=n)",
        "x.at[0].set(n)",
        "x.at[0].add(n)",
        "x.at[:1].max([n])",
        "x.at[5].get(fill_value=n)",
        "x.max(initial=n)",
    ],
)
def test_an_int_that_does_not_fit_raises(jax, jnp, formula):
    f = lambda x, n: np.asarray(eval(formula, {"jnp": jnp, "x": x, "n": n}))
    jitted = jax.jit(lambda x, n: eval(formula, {"jnp": jnp, "x": x, "n": n}))
    x = jnp.uint8([200, 3])
    assert_identical(jitted(x, 255), f(x, 255))
    for run in (f, jitted):
        for n in (256, -1):
            with pytest.raises(OverflowError):
                np.asarray(run(x, n))


@clause("PROM-6")
def test_counting_past_the_dtype_raises(jnp):
    assert jnp.arange(256, dtype="uint8")[-1] == 255
    assert jnp.linspace(0, 256, 2, endpoint=False, dtype="uint8").tolist() == [0, 128]
    for count in (
        lambda: jnp.arange(257, dtype="uint8"),
        lambda: jnp.arange(5, -2, -1, dtype="uint8"),
        lambda: jnp.linspace(0, 300, 3, dtype="uint8"),
        lambda: jnp.asarray(range(300), "uint8"),
        lambda: jnp.array([np.uint8(1), 300]),
        lambda: jnp.argsort(jnp.zeros(200), dtype="int8"),
    ):
        with pytest.raises(OverflowError):
            count()


@clause("PROM-6")
def test_a_bound_beyond_the_dtype_clips_nothing(jax, jnp):
    for clip in (jnp.clip, jax.jit(jnp.clip)):
        assert_identical(clip(jnp.uint8([0, 200]), -1, 256), np.uint8([0, 200]))
        assert_identical(clip(jnp.int8([-100, 100]), 5, 1000), np.int8([5, 100]))


@clause("PROM-13")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("formula", ["x / n", "n / x", "x / 4096 / 16 * n", "n - x", "n % x"])
def test_16_bit_floats_meet_ints_unrounded(jax, jnp, dtype, formula):
    x, f = jnp.array([256, 2048, 49152], dtype), lambda x, n: eval(formula)
    for n in (257, 2049, 65_700):
        exact = f(np.asarray(x).astype(np.float64), n)
        for found in (f(x, n), jax.jit(f)(x, n)):
            assert found.dtype == dtype
            assert_within(found, exact, ulps(exact, dtype, 0.5) + ulps(exact, np.float32, 1))


@clause("PROM-13")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_float16_meets_a_float_beyond_its_range_in_float32(jax, jnp, compiled):
    def run(f, x, number):
        return (jax.jit(f) if compiled else f)(jnp.asarray(x, "float16"), number)

    assert_identical(run(lambda x, k: x / k, 2**15, 2.0**17), np.float16(0.25))
    assert_identical(run(lambda x, k: k * x, 2**12, 2.0**-26), np.float16(2**-14))
    assert_identical(run(lambda x, k: x * k, 3, 0.1), np.float16(3) * np.float16(0.1))
    assert run(lambda x, k: x < k, 0, 1e-9) and run(lambda x, k: x == k, 0.1, 0.1)
