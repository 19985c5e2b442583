"""Lowering, and the cpu backend's compiler."""

import enum
import functools
import gc
import itertools
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refnn
from refnn import numpy as jnp
from refnn.backends.cpu import CpuBackend, compiler
from refnn.backends.cpu.kernels.blocks import TILE
from refnn.backends.fusion import fusions
from refnn.backends.program import Program, Step
from refnn.compiler.jit import MAX_PROGRAMS
from refnn.core.cell import Cell
from refnn.variables import GradientTape, Variable

# Each takes two square integer-valued matrices. Views and fresh values mix, to provoke aliasing.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b.T,
    lambda a, b: jnp.maximum(a, b[::-1]),
    lambda a, b: jnp.sign(a) @ jnp.sign(b),
    lambda a, b: a.T,
    lambda a, b: a.T.reshape(-1).reshape(a.shape),
    lambda a, b: jnp.broadcast_to(a[0], a.shape),
    lambda a, b: jnp.sign(a).sum(0) + b,
    lambda a, b: jnp.where(a < b, -a, b),
    lambda a, b: jnp.concatenate([a[1:], b[:1]]),
    lambda a, b: refnn.nn.relu(a),
    lambda a, b: refnn.grad(lambda x: (refnn.nn.relu(x)[1:] * b[1:]).sum())(a),
    lambda a, b: refnn.remat(jnp.negative)(a),
    lambda a, b: jnp.ones_like(a) * 2,
    lambda a, b: jnp.broadcast_to(a[b[0].argmax()], a.shape),
    lambda a, b: -(jnp.abs(a) - b[0]) + b[:, :1],
    lambda a, b: jnp.maximum(-a, a.T) - 1,
    lambda a, b: (a < b).astype("int8").astype(a.dtype) - b,
    lambda a, b: jnp.clip(jnp.floor(jnp.abs(a + 1) / 2) - 2, -3, 3),
    lambda a, b: a.at[b.argmax(0)].add(jnp.sign(b)),
]
picks = st.integers(0, 99)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), min_size=1, max_size=14),
    st.lists(picks, min_size=1, max_size=3),
    st.sampled_from([3, 130, 200]),
)
def test_random_programs_are_the_same_compiled(steps, outputs, size):
    def program(*values):
        for step, i, j in steps:
            values = (step(values[i % len(values)], values[j % len(values)]), *values)
        return [values[0], *(values[i % len(values)] for i in outputs)]

    calls = np.random.default_rng(0).integers(-3, 4, (3, 2, size, size)).astype(np.float32)
    with refnn.use_backend("cpu"):
        compiled = refnn.jit(program)
        results = [compiled(*args) for args in calls]
    with refnn.use_backend("reference"):
        for args, result in zip(calls, results):
            np.testing.assert_array_equal(result, program(*map(jnp.asarray, args)))


class Recording(CpuBackend):
    def compile(self, program):
        self.ops = [step.op for step in program.steps]
        return super().compile(program)


def test_unused_repeated_and_constant_work_is_removed():
    def f(x):
        jnp.exp(x)
        return jnp.sin(x) * jnp.sin(x) + jnp.cos(jnp.zeros(3))

    with refnn.use_backend(backend := Recording()):
        assert refnn.jit(f)(jnp.zeros(3)).tolist() == [1, 1, 1]
    assert backend.ops == ["sin", "multiply", "add"]


def test_a_replaced_kernel_is_used_and_may_return_its_argument():
    class Lazy(CpuBackend):
        def kernel(self, op):
            return (lambda x: x) if op == "abs" else super().kernel(op)

    with refnn.use_backend(Lazy()):
        f = refnn.jit(lambda x: jnp.abs(x - 5))
        assert [y.tolist() for y in (f(jnp.ones(1)), f(jnp.zeros(1)))] == [[-4], [-5]]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_steady_step_allocates_no_large_array(dtype):
    with refnn.use_backend("cpu"):
        step = refnn.jit(lambda w: w - 0.1 * refnn.grad(lambda w: jnp.tanh(w @ w).mean())(w))
        w = step(step(step(jnp.eye(300, dtype=dtype))))
        tracemalloc.start()
        for _ in range(5):
            w = step(w)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < w.nbytes / 4


@pytest.mark.parametrize("wrap", [lambda f: f, refnn.jit], ids=["eager", "jit"])
def test_a_small_part_does_not_keep_the_whole_alive(wrap):
    with refnn.use_backend("cpu"):
        x, corners = jnp.eye(300), wrap(lambda x: ((x + 1)[0, :2], (x + 2)[x[0].argmax()]))
        corners(x)
        tracemalloc.start()
        kept = [corners(x) for _ in range(20)]
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert kept[0][0].tolist() == [2, 1]
    assert held < x.nbytes


@pytest.fixture
def compiled(monkeypatch):
    """Check a function under jit against the reference, and return the steps that it became."""
    programs, generate = [], compiler.generate
    monkeypatch.setattr(compiler, "generate", lambda x: programs.append(x) or generate(x))

    def check(function, *args):
        with refnn.use_backend("cpu"):
            jitted = refnn.jit(function)
            results = jitted(*args)
            jitted(*refnn.tree.map(np.zeros_like, args))  # must leave those results alone
        with refnn.use_backend("reference"):
            expected = function(*refnn.tree.map(jnp.asarray, args))
        refnn.tree.map(np.testing.assert_array_equal, results, expected)
        return [(step.op, programs[-1].shapes[step.outputs[0]]) for step in programs[-1].steps]

    return check


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(400_001,), (3, 280_000), (1, 2, 1201, 130), (160_000, 1)])
def test_a_fusion_on_large_arrays_is_one_step(compiled, shape):
    def f(x, row, scalar):
        y = x * scalar + row
        return jnp.where(y > 0, y, -x), y < 1

    assert compiled(f, numbers(*shape), numbers(shape[-1]), np.float32(2)) == [("fusion", shape)]


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: (y + 1) * 2,
        lambda y: (y + 1) * y.T,
        lambda y: (y + 1) * y[0],
        lambda y: jnp.concatenate([z := y + 1, z * y]),
        lambda y: jnp.where(y * 2 > 0, y, 1),
    ],
)
def test_a_fusion_overwrites_only_what_it_has_finished_reading(compiled, tail):
    steps = compiled(lambda x: tail(x @ x).max(0), numbers(400, 400))
    assert "fusion" in dict(steps)


def long_formula(x, rate):
    return jnp.floor(jnp.abs(x * rate + 1) / 2) - x


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("layout", [jnp.asarray, jnp.transpose])
def test_alike_fusions_on_small_arrays_run_as_one(compiled, dtype, layout):
    leaves = [numbers(*shape).astype(dtype) for shape in [(3,), (4, 5), (0, 2), (2, 1, 3)]]
    steps = compiled(lambda xs: [long_formula(layout(x), 3) for x in xs], leaves)
    assert [step for step in steps if step[0] == "floor"] == [("floor", (29,))]


@pytest.mark.parametrize(
    "second",
    [
        lambda y, first: long_formula(y, 2),
        lambda y, first: long_formula(y.astype("float16"), 3),
        lambda y, first: long_formula(first[::-1], 3),
        lambda y, first: y - jnp.floor(jnp.abs(y * 3 + 1) / 2),
    ],
    ids=["scalar", "dtype", "dependent", "order"],
)
def test_fusions_that_differ_stay_apart(compiled, second):
    steps = compiled(lambda x, y: [z := long_formula(x, 3), second(y, z)], numbers(3), numbers(4))
    assert [op for op, _ in steps].count("floor") == 2


@pytest.mark.parametrize("window, strides", [(2, 2), (3, 2), (2, 3)])
@pytest.mark.parametrize("reused", [False, True])
def test_pooling_comes_before_relu_unless_another_step_reads_it(compiled, window, strides, reused):
    def loss(x):
        rectified = refnn.nn.relu(x)
        y = refnn.max_pool(rectified, (1, window, window, 1), (1, strides, strides, 1), "VALID")
        return (y * numbers(*y.shape, seed=1)).sum() + (rectified.max() if reused else 0)

    ops = [op for op, _ in compiled(refnn.value_and_grad(loss), numbers(2, 9, 8, 3))]
    assert (ops.index("max_pool") < ops.index("maximum")) != reused


@pytest.mark.parametrize("wrap", [refnn.jit, lambda f: f])
def test_a_long_sum_of_a_view_is_as_accurate_as_on_the_reference(wrap):
    errors = []
    for backend in ("cpu", "reference"):
        with refnn.use_backend(backend):
            total = wrap(lambda x: x[:, :256].sum())(jnp.asarray(np.full((2**14, 260), 0.1)))
        errors.append(abs(total.item() - 2**22 * float(np.float32(0.1))))
    assert errors[0] <= errors[1]


def test_the_gradient_of_a_batch_norm_of_no_rows_is_zero(compiled):
    def loss(*args):
        return refnn.ops.batch_norm(*args, eps=1e-5).sum()

    compiled(refnn.grad(loss, (0, 1, 2)), numbers(0, 3), numbers(3), numbers(3))


def test_threads_run_one_jitted_function_at_once():
    f, start = refnn.jit(lambda x: ((x @ x + 1) * 2 - x) @ x), threading.Barrier(2)

    def work(seed):
        x = numbers(200, 200, seed=seed)
        start.wait()
        with refnn.use_backend("cpu"):
            results = [f(x) for _ in range(40)]
        np.testing.assert_array_equal(results, [((x @ x + 1) * 2 - x) @ x] * 40)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [0, 1]))


def test_the_cache_keeps_a_bounded_number_of_programs():
    f = refnn.jit(lambda x, n: (jnp.ones((100, 100)) * x).sum() + n, static_argnums=1)

    def memory_after(values):
        with refnn.use_backend("cpu"):
            for n in values:
                f(1.0, n)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    full, later = memory_after(range(MAX_PROGRAMS)), memory_after(range(100, 100 + MAX_PROGRAMS))
    tracemalloc.stop()
    assert later < 1.2 * full


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("layout", [jnp.asarray, jnp.transpose])
def test_a_few_rows_times_a_large_narrow_matrix(compiled, dtype, layout):
    compiled(lambda x, w: x @ layout(w), *(numbers(n, 601).astype(dtype) for n in (3, 601)))


@pytest.mark.parametrize("shapes", [[(60,)] * 9, [(TILE + 60,)]], ids=["joined", "cut"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("f", [refnn.lax.erf, refnn.nn.gelu, refnn.nn.sigmoid, jnp.tanh])
def test_cutting_and_joining_arrays_changes_no_bit(shapes, dtype, f):
    def program(xs):
        return [3 * f(2 * x + 1) - 1 for x in xs]

    with refnn.use_backend("cpu"):
        rng = np.random.default_rng(0)
        xs = [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]
        np.testing.assert_array_equal(refnn.jit(program)(xs), program(xs))


def test_finding_a_long_fusion_looks_at_each_step_a_few_times():
    looks = []

    class Watched(Step):
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    steps = [Watched("sin", np.sin, {}, (i,), (i + 1,)) for i in range(500)]
    (fusion,) = fusions(Program((0,), {}, steps, (500,), []), lambda step: "alike")
    assert (fusion.inputs, fusion.outputs, fusion.steps) == ((0,), (500,), steps)
    assert len(looks) < 20 * len(steps)


def calling_back(action):
    """Return an identity whose kernel calls `action`, unless it is inside that call."""
    busy = threading.local()

    def kernel(x):
        if not vars(busy).get("now"):
            busy.now = True
            try:
                action()
            finally:
                busy.now = False
        return x.copy()

    return refnn.ops.Primitive("calling_back", lambda x: x, kernel)


@pytest.mark.parametrize("size", [3, 300])
def test_a_kernel_may_call_the_function_that_runs_it(size):
    hook = calling_back(lambda: f(jnp.zeros((size, size))))
    f = refnn.jit(lambda x: (y := (x + 1) * 2) + hook(y @ x) * y)
    for _ in range(3):
        assert (f(jnp.ones((size, size))) == 4 + 16 * size).all()


def test_a_call_inside_a_call_is_under_the_same_scopes():
    ones, seen = refnn.jit(lambda: jnp.ones(1)), []
    with refnn.enable_x64():
        refnn.jit(calling_back(lambda: seen.append(ones().dtype)))(jnp.ones(1))
    assert seen == ["float64"]


def test_a_tiled_fusion_may_be_interrupted_at_any_step():
    # `where` is a Python function, which runs while `x + 1` waits in a scratch block.
    f = refnn.jit(lambda x: jnp.where(x < 0, 0, x + 1) * 1)
    other = refnn.jit(lambda x: jnp.where(x < 0, 0, x + 5) * 1)
    x, inner = jnp.arange(2.0 * TILE), []
    with refnn.use_backend("cpu"):
        f(x), other(x)
        sys.settrace(lambda *_: inner.append(other(x)))  # at each call of a Python function
        try:
            y = f(x)
        finally:
            sys.settrace(None)
    np.testing.assert_array_equal([y, *inner], [x + 1, *[x + 5] * len(inner)])


def test_an_update_that_starts_inside_another_is_not_lost():
    v, pending = Variable(1), [10]
    add = refnn.jit(lambda n: v.assign_add(n).value())
    hook = calling_back(lambda: pending and add(pending.pop()))
    assert refnn.jit(lambda: v.assign(2 * hook(v.value())).value())() == 22 == v.value()


def test_an_update_that_always_overtakes_itself_raises():
    v = Variable(0, name="count")
    hook = calling_back(lambda: v.assign_add(1))
    with pytest.raises(RuntimeError, match="count.*changed each time"):
        refnn.jit(lambda: v.assign(-hook(v.value())))()


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_a_handler_that_interrupts_every_attempt_loses_no_update():
    v = Variable(0)
    hook = calling_back(lambda: signal.raise_signal(signal.SIGUSR1))
    step, add = (
        refnn.jit(lambda: v.assign(hook(v.value()) + 100)),
        refnn.jit(lambda: v.assign_add(1)),
    )
    previous = signal.signal(signal.SIGUSR1, handler := lambda *_: add())
    try:
        step()
    finally:
        assert signal.signal(signal.SIGUSR1, previous) is handler
    assert v.value() == 102  # the kernel ran twice


def test_threads_that_write_other_variables_run_at_once():
    barrier, variables = threading.Barrier(2, timeout=60), [Variable(0), Variable(1)]
    hook = calling_back(barrier.wait)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(refnn.jit(lambda v: v.assign(hook(v.value()) + 1)), variables))
    assert [int(v.value()) for v in variables] == [1, 2]


def test_threads_that_write_overlapping_variables_lose_no_update():
    a, b, c = variables = [Variable(0) for _ in range(3)]
    hook = calling_back(lambda: time.sleep(0))

    def work(pair):
        step = refnn.jit(lambda: [v.assign(hook(v.value()) + 1) for v in pair])
        for _ in range(100):
            step()
            pair[0].assign_add(1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [(a, b), (b, c), (c, a)]))
    assert [int(v.value()) for v in variables] == [300] * 3


def test_threads_whose_kernels_update_each_others_variables_do_not_deadlock():
    barrier, variables = threading.Barrier(2, timeout=60), [Variable(0), Variable(0)]

    def work(i):
        once = [lambda: (barrier.wait(), variables[1 - i].assign_add(10), barrier.wait())]
        hook = calling_back(lambda: once and once.pop()())
        refnn.jit(lambda v: v.assign(hook(v.value()) + 1))(variables[i])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [0, 1]))
    assert [int(v.value()) for v in variables] == [11, 11]


def test_steps_merge_only_if_their_operations_and_parameters_are_the_same():
    def infer(x, k):
        return x._replace(dtype=np.asarray(k[0]).dtype)

    fill = refnn.ops.Primitive("mine", infer, lambda x, k: np.full(x.shape, k[0]))
    other = refnn.ops.Primitive("mine", infer, lambda x, k: np.full(x.shape, 7))

    def f(x):
        return [*(fill(x, k=(k,)) for k in (1, 1.0, True, 0.0, -0.0)), other(x, k=(1,))]

    for run in (f, refnn.jit(f)):
        assert str([y.item() for y in run(jnp.zeros(()))]) == "[1, 1.0, True, 0.0, -0.0, 7]"


def test_a_cell_whose_keys_have_changed_type_is_traced_again():
    cell = Cell(None)
    f = refnn.jit(lambda: jnp.asarray(*cell.get()))
    for key, dtype in [(1, "int32"), (1.0, "float32"), (True, "bool"), (1, "int32")]:
        cell.set({key: jnp.ones(1)})
        assert f().dtype == f().dtype == dtype


def test_a_subclass_of_str_is_another_key():
    Name = enum.StrEnum("Name", ["a"])
    f = refnn.jit(lambda x: isinstance(*x, Name))
    assert [bool(f({key: 0})) for key in ("a", "a", Name.a, Name.a, "a")] == [0, 0, 1, 1, 0]


def test_any_error_of_a_users_kernel_shows_its_line_and_runs_it_once():
    calls = []
    hook = calling_back(lambda: calls.append(0) or 1 / 0)

    def f(x):
        return hook(x)  # the line

    with pytest.raises(ZeroDivisionError, match="# the line"):
        refnn.jit(f)(jnp.ones(2))
    assert calls == [0]


@pytest.mark.parametrize("looped", [False, True])
def test_finding_an_errors_line_repeats_no_effect(looped):
    calls = []
    send = calling_back(lambda: calls.append(0))
    send.has_effects = True
    f = (lambda x: refnn.fori_loop(0, 1, lambda _, x: send(x), x)) if looped else send
    with refnn.use_backend("cpu"), pytest.raises(IndexError):
        refnn.jit(lambda x, i: f(x)[i])(jnp.ones(2), 2)
    assert calls == [0]


def test_a_tape_may_watch_a_python_float_that_is_an_argument():
    def slope(x):
        with GradientTape() as tape:
            tape.watch(x)
            y = x * x + jnp.sin(x) * 0 - abs(x) + x.astype("float64")
        return tape.gradient(y, x)

    assert refnn.jit(slope)(3.0) == 6


@pytest.mark.parametrize(
    "use",
    [
        lambda x, k, n: jnp.where(x > k, k, n * x),
        lambda x, k, n: (
            jnp.full(2, k, "float64") + jnp.array([k, n], "float64") + jnp.array([x[0], k])
        ),
        lambda x, k, n: x.at[0].set(k).clip(-k, n) + jnp.arange(2).clip(-n, n),
        lambda x, k, n: x * (((k > 0) & (n > 0)) * k + (n < 0) / 3 + ((k > 0) + True)),
        lambda x, k, n: x * jnp.asarray(k) + jnp.astype(k, "float64"),
        lambda x, k, n: refnn.nn.leaky_relu(-x, k),
        lambda x, k, n: refnn.fori_loop(0, 2, lambda _, y: y + x[0], k),
        lambda x, k, n: Variable(np.zeros(()), dtype="float64").assign(k).value(),
        lambda x, k, n: refnn.random.fold_in(refnn.random.PRNGKey(n), n % 2**32 + 2**31),
        lambda x, k, n: x * divmod(n, 1000)[1] * 2**k * (k < n) * (n & 1 | 2 << 3) * n**-1,
    ],
)
def test_python_numbers_give_the_eager_result(use):
    args = jnp.asarray([1 / 3, 0.1], "float64"), 0.1, 2**40 + 1
    np.testing.assert_array_equal(refnn.jit(use)(*args), use(*args), strict=True)


def elementwise_steps(x, count):
    for _ in range(count):
        x = jnp.tanh(x * 0.9)
    return x.sum()


def shared_products(w, count):
    return functools.reduce(lambda x, _: refnn.remat(jnp.matmul)(x, w), range(count), w).sum()


def many_parameters(weights, count):
    return sum((jnp.sin(w) * w + 1).sum() for w in weights[:count])


@pytest.mark.parametrize("f", [elementwise_steps, shared_products, many_parameters])
def test_compiling_runs_lines_in_proportion_to_the_steps(f):
    def lines(count):
        x = [jnp.eye(2)] * count if f is many_parameters else jnp.eye(2)
        events = itertools.count()

        def counting(*_):
            next(events)
            return counting

        with refnn.use_backend("cpu"):
            sys.settrace(counting)
            try:
                refnn.jit(refnn.grad(lambda x: f(x, count)))(x)
            finally:
                sys.settrace(None)
        return next(events)

    lines(2)  # fills the caches
    assert lines(400) < 10.5 * lines(40)


@pytest.mark.parametrize("enabled", [False, True])
def test_compiling_leaves_the_garbage_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        refnn.jit(jnp.sin)(1.0)
        with pytest.raises(ZeroDivisionError):
            refnn.jit(lambda: 1 / 0)()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
