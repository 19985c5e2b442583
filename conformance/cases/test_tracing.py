import contextvars
import dataclasses
import itertools
import math
import signal
import threading
from collections import OrderedDict, defaultdict, namedtuple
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


@clause("JIT-1")
@pytest.mark.parametrize("transform", ["jit", "remat"])
def test_keyword_arguments_keep_their_order(jax, jnp, transform):
    f = getattr(jax, transform)(lambda **parts: jnp.stack(list(parts.values())))
    assert [f(b=1, a=2).tolist(), f(a=2, b=1).tolist()] == [[1, 2], [2, 1]]


# Python holds them all equal, or at least the neighbours.
ALIKE = [
    1,
    1,
    1.0,
    1.0,
    True,
    np.float16(1),
    np.int8(1),
    0.0,
    0.0,
    -0.0,
    np.float32(0),
    -np.float32(0),
]
Pair, Twin = namedtuple("Pair", "k rest"), namedtuple("Twin", "k rest")


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: object


def check_alike(jnp, f, wrap):
    """`f(wrap(k))` must give `k` back, whatever it was given before."""
    for k in ALIKE:
        assert_identical(f(wrap(k)), np.asarray(jnp.asarray(k)))
        assert np.signbit(np.asarray(f(wrap(k)), "float32")) == np.signbit(float(k))


@clause("JIT-2")
@pytest.mark.parametrize(
    "mapping",
    [dict, OrderedDict, lambda x: defaultdict(list, x)],
    ids=["dict", "ordered", "default"],
)
def test_equal_keys_that_differ(jax, jnp, mapping):
    check_alike(jnp, jax.jit(lambda x: jnp.asarray(*x)), lambda k: mapping({k: jnp.ones(1)}))


@clause("JIT-2")
def test_equal_static_data_that_differ(jax, jnp):
    Node = dataclasses.make_dataclass("Node", ["x", "k"])
    jax.tree.register_dataclass(Node, ["x"], ["k"])
    f = jax.jit(lambda node: jnp.asarray(node.k[0]))
    check_alike(jnp, f, lambda k: Node(jnp.ones(1), (k,)))


@clause("JIT-2")
def test_containers_that_hold_the_same(jax, jnp):
    f = jax.jit(lambda x: x)
    trees = [(1, 2), Pair(1, 2), Twin(1, 2), OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)]
    for tree in [*trees, defaultdict(list, a=1), defaultdict(set, a=1), {"a": 1}]:
        for _ in range(2):
            assert repr(jax.tree.map(int, f(tree))) == repr(tree)


NESTS = {
    "bare": (lambda k: k, lambda k: k),
    "tuple": (lambda k: ((k,),), lambda held: held[0][0]),
    "named": (lambda k: Pair(k, None), lambda held: held.k),
    "set": (lambda k: frozenset([k]), max),
    "dataclass": (lambda k: Frozen(Frozen(k)), lambda held: held.k.k),
}


@clause("JIT-3")
@pytest.mark.parametrize("nest", NESTS)
def test_equal_static_values_that_differ_inside(jax, jnp, nest):
    wrap, unwrap = NESTS[nest]
    check_alike(jnp, jax.jit(lambda held: jnp.asarray(unwrap(held)), static_argnums=0), wrap)


@clause("JIT-3")
def test_a_static_nan_is_traced_once(jax):
    traces = []
    f = jax.jit(traces.append, static_argnums=0)
    for _ in range(3):
        f(Frozen(float("nan")))
    assert len(traces) == 1


class Settings:
    def __init__(self, k):
        self.k, self.traces, self.log = k, 0, []


@clause("JIT-3")
@pytest.mark.parametrize(
    "options",
    [None, {"unsafe_hash": True}, {"eq": False, "slots": True}],
    ids=["plain", "by value", "slots"],
)
def test_a_static_argument_that_has_changed(jax, options):
    cls = dataclasses.make_dataclass("Settings", ["k"], **options) if options else Settings
    settings = cls(cls(2))
    f = jax.jit(lambda x, settings: x * settings.k.k, static_argnums=1)
    assert [f(1, settings), f(1, settings)] == [2, 2]
    settings.k.k = 3
    assert f(1, settings) == 3


@clause("JIT-3")
def test_a_static_argument_may_count_its_traces_and_keep_a_log(jax):
    def f(settings):
        settings.traces += 1

    f, settings = jax.jit(f, static_argnums=0), Settings(2)
    for i in range(3):
        f(settings)
        settings.log.append(i)
    assert settings.traces == 1


@clause("JIT-4")
def test_an_interceptor_that_has_changed(hk, jax, jnp):
    class Scaling(Settings):
        def __call__(self, next_f, args, kwargs, context):
            result = next_f(*args, **kwargs)
            return result * self.k if context.method_name == "__call__" else result

    @hk.to_module
    def one():
        return jnp.ones(())

    apply = jax.jit(hk.transform(lambda: one()()).apply)
    with hk.intercept_methods(interceptor := Scaling(2)):
        assert [apply({}, None), apply({}, None)] == [2, 2]
        interceptor.k = 3
        assert apply({}, None) == 3


def passing_through(hk, jax, how, f):
    """Return `f`, whose two arguments first go through a transformation."""

    def in_context(x, k):
        with hk.new_context():
            return jax.jit(f)(x, k)

    vjp, jvp = jax.custom_vjp(f), jax.custom_jvp(f)
    vjp.defvjp(lambda x, k: (f(x, k), None), lambda _, g: (g, None))
    jvp.defjvp(lambda primals, tangents: (f(*primals), tangents[0]))
    return {
        "jit": jax.jit(f),
        "nested": jax.jit(jax.jit(jax.remat(vjp))),
        "context": in_context,
        "remat": jax.remat(f),
        "cond": lambda x, k: jax.lax.cond(True, f, f, x, k),
        "switch": jax.jit(lambda x, k: jax.lax.switch(1, [f, f], x, k)),
        "custom_vjp": vjp,
        "custom_jvp": jvp,
    }[how]


every_way = pytest.mark.parametrize(
    "how", ["jit", "nested", "context", "remat", "cond", "switch", "custom_vjp", "custom_jvp"]
)


@clause("JIT-12")
@every_way
def test_a_python_float_keeps_its_bits(hk, jax, jnp, how):
    def f(x, k):
        return x * k, x * (1 - k), x * (-k / 3) ** 2, x * abs(k) ** 0.5, k > 0, x == k

    through, x = passing_through(hk, jax, how, f), jnp.ones((), "float64")
    for k in (0.1, 1e-50, 1e100, 1 + 1e-12):
        expected = [k, 1 - k, (k / 3) ** 2, k**0.5, True, False]
        found = [np.asarray(y).item() for y in through(x, k)]
        assert found == pytest.approx(expected, rel=1e-15, abs=0)


@clause("JIT-12")
@every_way
def test_a_python_float_is_rounded_once(hk, jax, jnp, how):
    through = passing_through(hk, jax, how, lambda x, k: x * k)
    # In float32 this is a tie, which would then round down.
    assert_identical(through(jnp.ones((), "float16"), 1 + 2**-11 + 2**-30), np.float16(1 + 2**-10))


@clause("JIT-12")
@every_way
def test_a_python_int_keeps_its_bits(hk, jax, jnp, how):
    def f(x, n):
        return (
            x * n,
            x + (n // 3 - 1),
            x + (~n >> 1),
            x < n,
            n % 7 == 2,
            x.astype("float64") * n / 4,
        )

    through, x = passing_through(hk, jax, how, f), jnp.ones((), "int64")
    for n in (2, 2**31, -(2**40), 2**53 + 1):
        expected = [n, n // 3, 1 + (~n >> 1), n > 1, n % 7 == 2, float(n) / 4]
        assert [np.asarray(y).item() for y in through(x, n)] == expected


@clause("JIT-12")
def test_a_python_bool_stays_a_bool(jax):
    f = jax.jit(lambda flag, k: (flag, ~flag, flag & (k > 0), ~(k > 0) | flag, flag != 0))
    for flag in (True, False):
        assert_identical(np.array(f(flag, 0.5)), np.array([flag, not flag, flag, flag, flag]))


@clause("JIT-12")
def test_a_python_int_beyond_int64(jax, jnp):
    f = jax.jit(lambda x, n: x * n)
    assert f(jnp.ones((), "uint64"), 2**64 - 1).item() == 2**64 - 1
    assert f(jnp.ones((), "float64"), 10**30).item() == 1e30


@clause("JIT-12")
def test_a_python_number_shows_as_a_weak_array(jax):
    seen = []
    jax.jit(lambda k, n: seen.extend([k, 1 - k, n / 2, n, n + 1]))(0.1, 3)
    assert [x.dtype.name for x in seen] == ["float32"] * 3 + ["int32"] * 2
    assert all(x.weak_type and x.shape == () for x in seen)


@clause("JIT-12")
@pytest.mark.parametrize("use", ["returned", "with int32", "squared"])
def test_a_python_int_that_does_not_fit_raises(jax, jnp, use):
    f = {
        "returned": lambda n: n,
        "with int32": lambda n: jnp.arange(2) + n,
        "squared": lambda n: n * n * 1.0,
    }
    with pytest.raises(OverflowError):
        jax.jit(f[use])(2**40)


@clause("JIT-12")
@pytest.mark.parametrize("transform", ["jit", "remat"])
def test_the_gradient_for_another_argument_keeps_the_bits(jax, jnp, transform):
    f = getattr(jax, transform)(lambda x, k, n: x * k * n)
    assert jax.grad(f)(jnp.ones((), "float64"), 0.1, 2**40).item() == 0.1 * 2**40


@clause("JIT-12")
@pytest.mark.parametrize("transform", ["jit", "remat", "vmap"])
def test_a_custom_rule_sees_the_whole_number(jax, jnp, transform):
    scaled = jax.custom_jvp(lambda x, k, n: x * k * n)
    scaled.defjvp(lambda xs, ts: (scaled(*xs), (ts[0] * xs[1] + xs[0] * ts[1]) * xs[2]))
    f = getattr(jax, transform)(lambda x: scaled(x, 0.1, 2**40))
    assert jax.grad(lambda x: f(x).sum())(jnp.ones(1, "float64")).item() == 0.1 * 2**40


@clause("JIT-13")
def test_a_signal_handler_may_call_the_function_that_it_interrupts(jax, jnp):
    if not hasattr(signal, "SIGUSR1") or threading.current_thread() is not threading.main_thread():
        pytest.skip("Signals can't be handled here.")

    @jax.jit
    def f(x):
        for _ in range(4):
            x = (((x + 1) * 3 - x) / 2 - 1.5).T + 1
        return x.sum(0)

    ones, zeros, inner, done = jnp.ones((300, 300)), jnp.zeros((300, 300)), [], threading.Event()
    f(ones)
    ready = threading.Semaphore()  # so that no handler interrupts another

    def handle(*_):
        inner.append(f(zeros))
        ready.release()

    def interrupt():
        while not done.wait(0.0005):
            if ready.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handle)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        try:
            outer = [f(ones)]
            while len(inner) < 10:
                outer.append(f(ones))
        finally:
            done.set()
    signal.signal(signal.SIGUSR1, previous)
    assert {*np.concatenate(outer)} == {1500} and {*np.concatenate(inner)} == {1200}


@clause("JIT-14")
@pytest.mark.parametrize("where", ["straight", "constant", "scan", "while", "branch", "gradient"])
def test_an_index_error_shows_its_line(jax, jnp, where):
    def f(x, i):
        x = x[i - 3] + x
        return x * x[i]  # out of range

    looped = lambda x, i: jax.lax.scan(lambda x, _: (f(x, i), None), x, None, length=2)[0]
    run = {
        "straight": f,
        "constant": lambda x, i: f(jnp.ones(3), jnp.asarray(3)),
        "scan": looped,
        "while": lambda x, i: jax.lax.fori_loop(0, i, lambda _, x: f(x, i), x),
        "branch": lambda x, i: jax.lax.cond(i > 0, looped, lambda x, _: x, x, i),
        "gradient": jax.grad(lambda x, i: looped(x, i).sum()),
    }[where]
    # A branch reads its condition, so even an asynchronous backend raises within the call.
    read = lambda x, i: jax.lax.cond(run(x, i).sum() > i, lambda: 1, lambda: 0)
    with pytest.raises(IndexError) as caught:
        jax.jit(read)(jnp.ones(3), 3)
    (note,) = caught.value.__notes__
    assert note.endswith("return x * x[i]  # out of range")
