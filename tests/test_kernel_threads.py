"""The cpu backend's threads keep to BLAS's limit, change no bit, and survive a fork and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import refnn as hk
from refnn import nn, tree
from refnn import numpy as jnp
from refnn.backends.cpu.compiler import scheduling
from refnn.backends.cpu.kernels import matmul, threads
from refnn.backends.cpu.kernels.threads import Task, instead_of_blas, parallel_map, start

# NumPy's. Other tests may load SciPy's later, which the kernels neither call nor hold.
BLAS = ThreadpoolController().select(user_api="blas")


def blas_limits():
    return {pool["num_threads"] for pool in BLAS.info()}


pytestmark = pytest.mark.skipif(not blas_limits(), reason="this BLAS has no limit to follow")


@pytest.fixture(autouse=True)
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def threads_used(count):
    """Run items of which `count` must overlap, and return the threads that took any."""
    together = threading.Barrier(count, timeout=30)

    def item(i):
        if i < count:
            together.wait()
        return threading.get_ident()

    return set(parallel_map(item, range(20)))


@pytest.mark.parametrize("limit", [1, 2])
def test_there_are_as_many_as_blas_may_have(limit):
    with threadpool_limits(limit):
        assert len(threads_used(limit)) == limit
        assert parallel_map(lambda _: blas_limits(), range(2)) == [{1}, {1}]
        assert blas_limits() == {limit}


def test_a_program_may_keep_the_threads_of_blas_between_its_maps():
    with threadpool_limits(2):
        assert instead_of_blas(lambda: (blas_limits(), len(threads_used(2))))() == ({1}, 2)
        assert blas_limits() == {2}


def test_the_bits_are_the_same_for_any_number():
    def loss(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(24, 3)(x), is_training=True)
        x = hk.DepthwiseConv2D(1, 3)(nn.gelu(x, approximate=False))
        x = hk.max_pool(x, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
        return jnp.sin(nn.softmax(hk.LayerNorm(-1, True, True)(x))).mean()

    model = hk.transform_with_state(loss)
    x = jnp.asarray(np.random.default_rng(0).normal(size=(13, 31, 29, 5)), np.float32)
    params, state = model.init(hk.random.PRNGKey(0), x)
    gradient = hk.jit(hk.grad(lambda *args: model.apply(args[0], state, None, args[1])[0], (0, 1)))
    found = []
    for limit in (1, 2, 3):
        with threadpool_limits(limit):
            found.append([y.numpy().tobytes() for y in tree.leaves(gradient(params, x))])
    assert found[0] == found[1] == found[2]


def integers(*shape, dtype=np.float32):
    """Small ones, whose products are exact however they are cut."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("left", "right"),
    [((701, 200), (200, 199)), ((30, 999), (999, 901)), ((5, 200, 201), (5, 201, 202))],
)
def test_a_product_is_shared_out_where_blas_is_held(monkeypatch, left, right, dtype):
    x, y, counts = integers(*left, dtype=dtype), integers(*right, dtype=dtype), []
    spy = lambda f, items: counts.append(len(items)) or parallel_map(f, items)
    monkeypatch.setattr(matmul, "parallel_map", spy)
    with threadpool_limits(3):
        product = instead_of_blas(matmul.matmul)(x, y)
    np.testing.assert_array_equal(product, x.astype(np.float32) @ y.astype(np.float32))
    assert counts == [3]


def chain_gradients(weights, x):
    def loss(weights):
        h = x
        for w in weights:
            h = jnp.clip(h @ w, -1, 1)
        return h.sum()

    return hk.grad(loss)(weights)


def test_products_in_the_background_keep_their_arguments_until_they_end(monkeypatch):
    weights, x, started = [integers(130 + i, 131 + i) for i in range(7)], integers(1100, 130), []

    def late(function):
        started.append(function)
        return start(lambda: (time.sleep(0.02), function()))

    monkeypatch.setattr(scheduling, "start", late)
    with hk.use_backend("reference"):
        expected = chain_gradients(weights, x)
    for limit in (1, 2, 3):
        with threadpool_limits(limit), hk.use_backend("cpu"):
            tree.map(np.testing.assert_array_equal, hk.jit(chain_gradients)(weights, x), expected)
    assert len(started) > 3 * scheduling._AT_ONCE


def test_it_changes_no_bit_which_thread_makes_a_product_in_the_background(monkeypatch):
    rng, found = np.random.default_rng(0), []
    x, *weights = (rng.normal(0, 0.1, (n, 130)).astype(np.float32) for n in (1100, *[130] * 7))
    gradients = hk.jit(chain_gradients)
    for begin in (lambda f: (start(f), time.sleep(0.02))[0], Task):  # a helper, or none
        monkeypatch.setattr(scheduling, "start", begin)
        with threadpool_limits(2), hk.use_backend("cpu"):
            found.append([g.numpy().tobytes() for g in gradients(weights, x)])
    assert found[0] == found[1]


def test_programs_that_start_together_do_not_wait_for_each_other(monkeypatch):
    together, limits = threading.Barrier(2, timeout=30), threads._limits
    monkeypatch.setattr(threads, "_limits", lambda: time.sleep(0.001) or limits())
    program = instead_of_blas(lambda: (threads.granted(), together.wait())[0])
    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            other = pool.submit(program)
            assert min(program(), other.result()) == 0


def test_an_error_leaves_nothing_running_in_the_background():
    begun, done = threading.Event(), []

    def program():
        start(lambda: (begun.set(), time.sleep(0.05), done.append("first")))
        start(lambda: done.append("second"))
        begun.wait(30)
        raise KeyError

    with threadpool_limits(2):
        with pytest.raises(KeyError):
            instead_of_blas(program)()
        assert (done, len(threads_used(2)), done) == (["first"], 2, ["first"])
        with pytest.raises(ZeroDivisionError):
            instead_of_blas(lambda: start(lambda: 1 / 0).finish())()


def test_a_kernel_of_the_users_keeps_the_threads_of_blas():
    seen = []
    looking = hk.ops.Elementwise("looking", lambda x: seen.append(blas_limits()) or x, None)
    with threadpool_limits(2), hk.use_backend("cpu"):
        hk.jit(lambda x: looking(x * 2 + 1))(jnp.ones(2**20))
    assert seen == [{2}]


def test_ctrl_c_stops_every_thread_and_restores_the_limit():
    done = []

    def item(i):
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.01)
        done.append(i)

    with threadpool_limits(2):
        with pytest.raises(KeyboardInterrupt):
            parallel_map(item, range(1000))
        count = len(done)
        assert (blas_limits(), len(threads_used(2))) == ({2}, 2)
        assert len(done) == count < 999


def test_an_error_in_another_thread_is_raised():
    together = threading.Barrier(2, timeout=30)

    def item(_):
        together.wait()
        return 1 / (threading.current_thread() is threading.main_thread())

    with threadpool_limits(2), pytest.raises(ZeroDivisionError):
        parallel_map(item, range(2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")  # other tests may have left threads
def test_both_sides_of_a_fork_have_threads():
    with threadpool_limits(2):
        threads_used(2)
        if not (child := os.fork()):
            try:
                os._exit(len(threads_used(2)))
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert len(threads_used(2)) == 2


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def default_of_two():
    """A limit that no thread holds, as if it came from the environment."""
    before = min(blas_limits())
    in_a_thread(lambda: threadpool_limits(2))
    yield
    in_a_thread(lambda: threadpool_limits(before))


@pytest.mark.usefixtures("default_of_two")
def test_a_kernel_leaves_the_limit_for_any_thread_to_set():
    def limited():
        with threadpool_limits(1):
            return blas_limits()

    threads_used(2)
    assert in_a_thread(limited) == {1}
    assert in_a_thread(lambda: parallel_map(lambda _: blas_limits(), range(2))) == [{1}, {1}]


def test_threads_and_those_of_blas_together_keep_to_a_limit_that_another_thread_holds():
    def item(_):
        time.sleep(0.01)
        return threading.get_ident(), max(blas_limits())

    with threadpool_limits(2):
        assert sum(dict(in_a_thread(lambda: parallel_map(item, range(4)))).values()) <= 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.usefixtures("default_of_two")
def test_a_child_forked_during_another_threads_kernel_has_the_users_limit():
    working, forked = threading.Event(), threading.Event()

    def item(_):
        if threading.current_thread() is caller:
            working.set()
            forked.wait(30)
        else:
            working.wait(30)

    caller = threading.Thread(target=parallel_map, args=(item, range(2)))
    caller.start()
    working.wait(30)
    if not (child := os.fork()):
        try:
            os._exit(min(blas_limits()))
        finally:
            os._exit(0)
    forked.set()
    caller.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert blas_limits() == {2}


INTERRUPTED = """
import signal, numpy, threadpoolctl
from refnn.backends.cpu.kernels.threads import parallel_map

blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
blas.limit(limits=2)
parallel_map(int, range(2))
signal.signal(signal.SIGALRM, signal.default_int_handler)
for i in range(400):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + i * 1e-6)
        for _ in range(1000):
            parallel_map(int, range(2))
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
    assert blas.info()[0]["num_threads"] == 2
assert parallel_map(lambda _: blas.info()[0]["num_threads"], range(2)) == [1, 1]
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
def test_ctrl_c_at_any_moment_leaves_no_lock_held_and_the_limit_as_it_was():
    assert subprocess.run([sys.executable, "-c", INTERRUPTED], timeout=120).returncode == 0
