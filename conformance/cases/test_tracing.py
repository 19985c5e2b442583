import contextvars
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


@clause("JIT-1")
def test_trees_go_in_and_out(jax, jnp):
    f = jax.jit(lambda p, *, by: {"sum": p["a"] + by, "same": p["b"], "none": None, "two": 2})
    result = f({"a": jnp.arange(2), "b": [np.float32(3)]}, by=10)
    assert jax.tree.map(lambda x: x.tolist(), result) == {
        "sum": [10, 11],
        "same": [3],
        "none": None,
        "two": 2,
    }


@clause("JIT-1")
def test_a_python_scalar_stays_weak(jax, jnp):
    half = jnp.ones(2, jnp.float16)
    assert jax.jit(lambda x, k: x * k)(half, 2.0).dtype == "float16"
    assert (jax.jit(lambda k: k + 1)(2.0) * half).dtype == "float16"
    assert jax.jit(lambda x, k: x * k)(half, np.float32(2)).dtype == "float32"


@clause("JIT-1")
def test_transformations_nest_in_any_order(jax):
    for order in sorted(set(itertools.permutations(["grad", "grad", "jit", "jit", "remat"]))):
        f = lambda x: x**4
        for name in order:
            f = getattr(jax, name)(f)
        assert (f(2.0), f(3.0)) == (48, 108), order


@clause("JIT-2")
def test_one_trace_for_each_signature(jax, jnp):
    traces = []
    f = jax.jit(lambda x: traces.append(None))
    counts = []
    for x in (jnp.ones(2), jnp.zeros(2), jnp.ones(3), jnp.ones(2, int), [jnp.ones(2)], jnp.ones(2)):
        f(x)
        counts.append(len(traces))
    assert counts == [1, 1, 2, 3, 4, 4]


@clause("JIT-3")
@pytest.mark.parametrize(
    "static", [{"static_argnums": 1}, {"static_argnames": "mode"}], ids=["number", "name"]
)
def test_a_static_argument_however_it_is_passed(jax, static):
    f = jax.jit(lambda x, mode: -x if mode == "flip" else x, **static)
    assert [f(1, "flip"), f(1, "keep"), f(1, mode="flip"), f(1, mode="keep")] == [-1, 1, -1, 1]
    with pytest.raises(ValueError):
        f(1, ["flip"])


@clause("JIT-3")
def test_equal_static_values_of_different_types(jax, jnp):
    f = jax.jit(lambda k: jnp.asarray(k), static_argnums=0)
    assert [str(f(k).dtype) for k in (1, 1.0, True)] == ["int32", "float32", "bool"]


@clause("JIT-3")
def test_a_string_must_be_static(jax):
    with pytest.raises(TypeError):
        jax.jit(lambda mode: 1)("flip")


@clause("JIT-4")
def test_x64_gets_its_own_trace(jax, jnp):
    f = jax.jit(lambda: jnp.ones(1))
    assert f().dtype == "float32"
    with jax.enable_x64(True):
        assert f().dtype == "float64"


@clause("JIT-5")
def test_a_captured_array_is_frozen(jax, jnp):
    box = [jnp.asarray(1)]
    f = jax.jit(lambda x: x + box[0])
    assert f(10) == 11
    box[0] = jnp.asarray(2)
    assert f(10) == 11


@clause("JIT-6")
def test_a_captured_value_under_a_transformation_is_fresh(jax):
    box = []
    scaled = jax.jit(lambda x: x * box[-1] ** 2)

    def f(w):
        box.append(w)
        return scaled(10.0)

    assert [jax.grad(f)(1.0), jax.grad(f)(2.0), jax.jit(f)(3.0), f(4.0)] == [20, 40, 90, 160]


@clause("JIT-7")
@pytest.mark.parametrize("use", [bool, int, float, range, np.asarray], ids=lambda f: f.__name__)
def test_python_cannot_see_a_traced_value(jax, use):
    with pytest.raises(TypeError):
        jax.jit(lambda x: [use(x), None][1])(1)


@clause("JIT-7")
def test_a_traced_value_expires(jax):
    leaked = []
    jax.jit(leaked.append)(1.0)
    with pytest.raises(Exception, match="outside|scope"):
        leaked[0] + 1


@clause("JIT-8")
@pytest.mark.parametrize("size", [4, 100_000])
def test_results_and_their_views_survive_later_calls(jax, jnp, size):
    f = jax.jit(lambda x, k: ((x * k + 1).reshape(2, -1).T, x - k))
    x = jnp.ones(size)
    kept = [(np.asarray(f(x, k)[0])[1:], f(x, k)[1][::2]) for k in range(8)]
    for k, (host_view, view) in enumerate(kept):
        assert_identical(host_view, np.full((size // 2 - 1, 2), k + 1, np.float32))
        assert_identical(view, np.full(size // 2, 1 - k, np.float32))


@clause("JIT-8")
def test_threads_share_a_jitted_function(jax, jnp):
    f = jax.jit(lambda x: ((x + 1) * (x + 2) - x * x) / 2)

    def extremes(k):
        results = [f(jnp.full(50_000, k, jnp.float32)) for _ in range(20)]
        return {float(reduce(y)) for y in results for reduce in (jnp.min, jnp.max)}

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, extremes, k) for k in range(4)]
        assert [job.result() for job in jobs] == [{1.5 * k + 1} for k in range(4)]


@clause("JIT-9")
def test_eval_shape_needs_no_memory(jax, jnp):
    huge = jax.ShapeDtypeStruct((10**6, 10**6), jnp.bfloat16)
    result = jax.eval_shape(lambda x, k: {"y": (x @ x.T * k)[:5], "i": x.argmax(0)}, huge, k=2.0)
    assert result == {
        "y": jax.ShapeDtypeStruct((5, 10**6), jnp.bfloat16),
        "i": jax.ShapeDtypeStruct((10**6,), jnp.int32),
    }


@clause("JIT-9")
def test_eval_shape_finds_shape_errors(jax, jnp):
    with pytest.raises(TypeError):
        jax.eval_shape(jnp.matmul, jnp.ones((2, 3)), jnp.ones((2, 3)))


@clause("JIT-10")
def test_a_key_sequence_advances_on_every_call(hk, jax):
    plain, captured = hk.PRNGSequence(7), hk.PRNGSequence(7)
    draw = jax.jit(lambda: next(captured))
    for reserve in (0, 0, 2, 0, 0, 0):
        for keys in (plain, captured) if reserve else ():
            keys.reserve(reserve)
        assert_identical(draw(), next(plain))


@clause("JIT-10")
def test_a_failed_or_abstract_call_advances_nothing(hk, jax, jnp):
    keys = hk.PRNGSequence(7)
    # A branch reads its condition, so even an asynchronous backend raises within the call.
    word = lambda i: jax.lax.cond(next(keys)[i] > 0, lambda: 1, lambda: 0)
    jax.eval_shape(word, 0)
    with pytest.raises(IndexError):
        jax.jit(word)(2)
    assert_identical(next(keys), next(hk.PRNGSequence(7)))


@clause("JIT-11")
def test_a_program_prints_its_operations(jax, jnp):
    program = jax.make_program(lambda x, w: jnp.tanh(x @ w))(jnp.ones((4, 3)), jnp.ones((3, 2)))
    assert str(program).splitlines() == [
        "program(v0: float32[4,3], v1: float32[3,2]):",
        "  v2: float32[4,2] = matmul(v0, v1)",
        "  v3: float32[4,2] = tanh(v2)",
        "  return v3",
    ]


@clause("JIT-1", "JIT-8")
def test_a_row_at_a_computed_index_is_a_value_of_its_own(jax, jnp):
    x, scores = jnp.ones((2, 3)), jnp.arange(2.0)
    f = jax.jit(lambda x, s: (x * 2)[s.argmax()] + (x + 100).sum(0))
    assert f(x, scores).tolist() == [204] * 3
    row = jax.jit(lambda x, s: (x * 2)[s.argmax()])
    assert [y.tolist() for y in (row(x, scores), row(0 * x, scores))] == [[2] * 3, [0] * 3]


@clause("JIT-1")
def test_a_weak_float64_stays_wide_after_its_scope_has_closed(jax, jnp):
    def f():
        with jax.enable_x64(True):
            return jax.nn.gelu(jnp.asarray(0.1))

    exact = 0.05 * (1 + math.tanh(math.sqrt(2 / math.pi) * (0.1 + 0.044715e-3)))
    assert jax.jit(f)().item() == pytest.approx(exact, rel=1e-14)


@clause("JIT-1")
def test_in_a_context_the_arguments_become_arrays_all_the_same(hk, jax):
    with hk.new_context():
        assert jax.jit(lambda a, b: a.at[0].set(1 / b))(np.zeros(2), 0.0).tolist() == [np.inf, 0]
