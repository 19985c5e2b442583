"""The engine's limits, memory behaviour and error messages."""

import gc
import os
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import refnn
from refnn import backends, tree
from refnn import numpy as jnp
from refnn.compiler.jit import MAX_PROGRAMS
from refnn.ops.primitive import Primitive


def python(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def peak_bytes(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_chain_of_100_000_operations_differentiates():
    def chain(x):
        y = x
        for _ in range(100_000):
            y = y + x
        return y

    assert refnn.grad(chain)(0.0) == 100_001


def test_training_in_float32_imports_only_numpy():
    result = python(
        "import sys, refnn\n"
        "refnn.jit(refnn.grad(lambda x: refnn.nn.relu(x @ x).mean()))(refnn.numpy.eye(2))\n"
        "refnn.optim.adam, refnn.Linear\n"
        "slow = 'ml_dtypes', 'numpy.ma', 'numpy.random', 'pytest', 'rich', 'safetensors', 'scipy'\n"
        "slow += 'refnn.distribute', 'refnn.formats', 'refnn.variables'\n"
        "print([name for name in slow if name in sys.modules])"
    )
    assert result.stdout == "[]\n", result.stderr


def test_the_environment_chooses_the_backend():
    code = "import refnn; print(refnn.numpy.ones(1).home.name)"
    assert python(code, REFNN_BACKEND="reference").stdout == "reference\n"
    assert python(code, REFNN_BACKEND="").stdout == "cpu\n"
    assert "reference, cpu" in (error := python(code, REFNN_BACKEND="gpu").stderr)
    assert "REFNN_BACKEND" in error


def test_a_backend_is_found_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugged_in.py").write_text(
        "from refnn.backends import Backend\nclass Plugged(Backend):\n    name = 'plugged'\n"
    )
    (info := tmp_path / "plugged_in-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugged-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[refnn.backends]\nplugged = plugged_in:Plugged\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "plugged" in backends.names()
    assert backends.get("plugged") is backends.get("plugged_in:Plugged")


def test_a_registered_backend_is_found_by_name(monkeypatch):
    monkeypatch.setattr(backends.registry, "REGISTERED", {})
    backend = backends.Backend()
    with pytest.raises(TypeError, match="Backend has no name. Give it one"):
        backends.register(backend)
    backend.name = "cpu"
    with pytest.raises(ValueError, match="another name"):
        backends.register(backend)
    backend.name = "extra"
    backends.register(backend)
    assert backends.get("extra") is backend


@pytest.mark.parametrize("wrap", [lambda f: f, refnn.jit], ids=["eager", "jit"])
def test_remat_keeps_only_the_blocks_boundaries(wrap):
    def block(x):
        wide = jnp.stack([x, 2 * x, 3 * x, 4 * x])
        return jnp.sin(jnp.sin(wide)).sum(0)

    def peak(block):
        def loss(x):
            for _ in range(20):
                x = block(x)
            return x.sum()

        return peak_bytes(wrap(refnn.grad(loss)), jnp.arange(200_000.0))  # dwarfs the compiling

    gc.disable()  # a reference cycle would hold memory until the collector came by
    try:
        assert peak(refnn.remat(block)) < peak(block) / 3
    finally:
        gc.enable()


def test_the_jit_cache_is_bounded():
    traced = []
    f = refnn.jit(lambda x: traced.append(len(x)))
    for size in [*range(MAX_PROGRAMS + 1), MAX_PROGRAMS, 1, 0]:
        f(np.ones(size))
    assert traced == [*range(MAX_PROGRAMS + 1), 0]


def test_a_gradient_keeps_nothing_alive():
    seen = []

    def f(x):
        seen.append(weakref.ref(y := x * x))
        return refnn.remat(lambda: y * x)()

    gc.disable()
    try:
        refnn.grad(f)(2.0)
        assert seen[0]() is None
    finally:
        gc.enable()


def test_a_tree_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        tree.leaves(loop)


ones = np.ones(2)


@pytest.mark.parametrize(
    ("mistake", "repair"),
    [
        (lambda: refnn.jit(lambda x: 1 if x else 0)(1), "static_argnums"),
        (lambda: refnn.jit(lambda x: x)("relu"), "static_argnums"),
        (lambda: refnn.jit(lambda x: x, static_argnames="y"), r"\['y'\] static"),
        (lambda: refnn.jit(lambda x: x, static_argnums=0)([1]), "Pass a tuple"),
        (lambda: refnn.jit(ones), r"jit\(f\)\(x\)"),
        (lambda: refnn.grad(np.tanh)(1.0), "refnn.numpy"),
        (lambda: refnn.grad(jnp.sin)(ones), r"float32\[2\].*sum"),
        (lambda: refnn.grad(jnp.sin)(1), "Write 2.0 for 2"),
        (lambda: refnn.grad(lambda x: (x, "log"))(1.0), "has_aux=True"),
        (lambda: refnn.grad(jnp.sin, has_aux=True)(1.0), r"pair \(output, aux\)"),
        (lambda: refnn.grad(jnp.sin, 1)(1.0), "by position"),
        (lambda: refnn.jvp(jnp.sin, 1.0, 1.0), r"jvp\(f, \(x,\), \(dx,\)\)"),
        (lambda: refnn.custom_vjp(jnp.sin)(1.0), "defvjp"),
        (lambda: jnp.ones(2) + jnp.ones(3), r"\(2,\) and \(3,\).*reshape"),
        (lambda: jnp.ones((2, 3)) @ jnp.ones((2, 3)), r"float32\[2,3\].*Transpose"),
        (lambda: jnp.ones(2).__setitem__(0, 1), r"x.at\[i\].set"),
        (lambda: jnp.asarray([1j]), "can't hold complex"),
        (lambda: jnp.asarray([2**40]), "enable_x64"),
        (lambda: tree.map(max, {"a": [1, 2]}, {"a": [1]}), r"at \['a'\]"),
        (lambda: tree.map({"a": 1}, abs), "function first"),
        (lambda: refnn.remat(jnp.add, static_argnums=5)(1, 2), "static_argnums"),
        (lambda: refnn.dropout(refnn.random.PRNGKey(0), ones, 0.5), r"dropout\(key, rate, x\)"),
        (lambda: refnn.random.normal(refnn.random.PRNGKey(0), [1], int), "cast the layer's input"),
        (lambda: refnn.optim.softmax_cross_entropy_with_integer_labels(ones, 2), "class label"),
        (lambda: refnn.jit(lambda i: refnn.remat(lambda: ones[i])())(0), "hand it to NumPy"),
        (lambda: tree.unflatten([1], tree.structure(1)), "structure first"),
        (lambda: refnn.use_backend("missing.module:B"), "PYTHONPATH"),
    ],
)
def test_an_error_names_the_repair(mistake, repair):
    with pytest.raises(Exception, match=repair):
        mistake()


@pytest.mark.parametrize("rows", [0, 3])
def test_vmap_loops_over_a_primitive_that_has_no_batching_rule(rows):
    class Convolving(backends.Backend):
        name = "convolving"

        def kernel(self, op):
            return np.convolve if op == "convolve" else None

    convolve = Primitive("convolve", lambda x, w, mode: x)
    xs, w = np.arange(rows * 4, dtype="float32").reshape(rows, 4), np.float32([1, 2, 3])
    with refnn.use_backend(Convolving()):
        ys = refnn.vmap(lambda x: convolve(x, jnp.asarray(w), mode="same"))(xs)
    assert ys.shape == xs.shape
    assert ys.tolist() == [np.convolve(x, w, "same").tolist() for x in xs]


@pytest.mark.parametrize("kind", [float, np.float32])
def test_static_zeros_of_either_sign_get_their_own_programs(kind):
    f = refnn.jit(lambda x, factors: 1 / (x * factors[0]), static_argnums=1)
    assert [float(f(1.0, (kind(zero),))) for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_a_block_entered_inside_itself_is_refused_and_still_ends():
    block = refnn.enable_x64()
    with pytest.raises(RuntimeError, match="only once"), block, block:
        pass
    assert jnp.zeros(()).dtype == "float32"


def test_a_block_decorates_a_recursive_function():
    @refnn.enable_x64()
    def dtypes(depth):
        return [*(dtypes(depth - 1) if depth else []), jnp.zeros(()).dtype]

    assert [*dtypes(1), jnp.zeros(()).dtype] == ["float64", "float64", "float32"]


@pytest.mark.parametrize("wrong", [tuple, lambda pair: refnn.ShapeDtypeStruct(*pair)])
def test_a_type_rule_must_return_a_type(wrong):
    last = Primitive("last", lambda x: wrong((x.shape[:-1], x.dtype)))
    with pytest.raises(TypeError, match="with_shape"):
        last(jnp.eye(2))


def test_a_buffer_has_the_usual_one_of_two_equal_dtypes():
    # NumPy may make a large int a `ulonglong`, which equals uint64, but which PyTorch refuses.
    for data in (2**63, np.array([1], np.ulonglong)):
        assert np.asarray(jnp.asarray(data, np.ulonglong)).dtype.type is np.uint64


@pytest.mark.parametrize("call", [refnn.pure_callback, refnn.io_callback])
@pytest.mark.parametrize("transform", [lambda f: f, refnn.jit, refnn.vmap])
def test_a_callback_keeps_the_64_bits_that_were_declared(call, transform):
    def thirds(x):
        like = x, refnn.ShapeDtypeStruct(x.shape, "float32")
        return call(lambda x: (np.asarray(x) / 3,) * 2, like, x)

    wide, narrow = transform(thirds)(jnp.ones(2, "float64"))
    assert wide.tolist() == [1 / 3] * 2
    assert narrow.tolist() == [np.float32(1 / 3)] * 2


@pytest.mark.parametrize(
    "f", [lambda n: n + n, lambda n: -n - n - 1, lambda n: n // 1 + 2**62, lambda n: 2 * n]
)
def test_a_traced_python_int_never_wraps_around(f):
    exact = refnn.jit(lambda n: jnp.asarray(f(n), "int64"))
    assert int(exact(2**62 - 1)) == f(2**62 - 1)
    with pytest.raises(OverflowError, match="int64"):
        exact(2**62)


def test_argnums_may_be_a_numpy_integer():
    assert refnn.grad(lambda a, b: a * b, np.int64(1))(2.0, 3.0) == 2
    assert refnn.jit(len, static_argnums=np.int64(0))("ab") == 2
