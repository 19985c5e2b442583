"""`refnn run` and `refnn.compat.install()`, each in a process of its own."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from refnn import checkpoint
from refnn.compat import hook

ROOT = Path(__file__).parent.parent

FAULTY = """
from refnn import backends

class Faulty(backends.Backend):
    name = "faulty"

    def kernel(self, op):
        right = backends.get("reference").kernel(op)
        return (lambda x: (right(x) * 1.001).astype(x.dtype)) if op in ("exp", "sin") else right
"""


@pytest.fixture
def python(tmp_path):
    """Write `program.py`, run Python with these arguments, and return how that went."""

    def command(text, *arguments):
        (tmp_path / "program.py").write_text(text)
        words = [sys.executable, *arguments]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return command


@pytest.fixture
def run(python):
    return lambda text, *words: python(text, "-m", "refnn", "run", *words)


LIKE_PYTHON = """
import sys
print(__name__, __file__, sys.argv, sys.path, "numpy" in sys.modules, sys.flags.optimize)
if "fail" in sys.argv:
    1 / 0
sys.exit(7)
"""


@pytest.mark.parametrize(
    "words", ["program.py --strict -m x -- -h", "-m program --devices 0 -- fail"]
)
def test_it_behaves_as_python_does(python, words):
    real = python(LIKE_PYTHON, "-O", *words.split())
    ours = python(LIKE_PYTHON, "-O", "-m", "refnn", "run", *words.split())
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        real.returncode,
        real.stdout,
        real.stderr,
    )
    assert real.returncode == (1 if "fail" in words else 7)


CHILDREN = """
import multiprocessing, subprocess, sys
import jax

def describe():
    try:
        jax.numpy.ones(1)[2]
    except IndexError:
        print(jax.device_count(), jax.numpy.ones(1).home.name, flush=True)

if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "import program; program.describe()"])
    child = multiprocessing.get_context("spawn").Process(target=describe)
    child.start(), child.join()
"""


def test_the_options_reach_child_processes(run):
    done = run(CHILDREN, "--strict", "--devices", "3", "--backend", "reference", "program.py")
    assert (done.stdout, done.stderr) == ("3 reference\n" * 2, "")


INSTALLED = """
import importlib.util, pickle, sys, types
from concurrent.futures import ThreadPoolExecutor
import numpy as np, pytest
import refnn
from refnn import numpy as own

with pytest.raises(IndexError):
    own.ones(1)[2]
sys.modules["jax"] = types.ModuleType("jax")
with pytest.raises(RuntimeError, match="real jax is already imported"):
    refnn.compat.install()
del sys.modules["jax"]

pool = ThreadPoolExecutor(1)
pool.submit(int).result()  # its thread is older than every setting
refnn.compat.install(devices=4)
import jax, jax.numpy as jnp

refnn.checkpoint.save("saved", {"wide": np.float64([0.1]), "key": jax.random.key(0)})
assert refnn.checkpoint.load("saved")["wide"].tolist() == [0.1]

import numpy.ma, scipy.special
assert "ml_dtypes" not in sys.modules and np.dtype("bfloat16") == jnp.bfloat16

elsewhere = lambda f: pool.submit(f).result()
assert elsewhere(lambda: jnp.arange(3)[9]) == 2
jax.config.update("jax_threefry_partitionable", False)
assert elsewhere(lambda: jax.random.split(jax.random.PRNGKey(0))[0, 0]) == 4146024105
ones = jax.jit(lambda: jnp.ones(1))
assert ones().dtype == "float32"
doubled = jax.linear_transpose(lambda x: 2 * x, jax.ShapeDtypeStruct((1,), "float64"))
assert doubled(ones())[0].dtype == "float32"
jax.config.update("jax_enable_x64", True)
assert elsewhere(ones).dtype == "float64"

assert pickle.loads(pickle.dumps(jnp.ones)) is jnp.ones
x = jnp.arange(8).reshape(2, 4)
mesh = jax.make_mesh((2, 2), ("a", "b"))
shards = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, ("b", "a")))).addressable_shards
assert [(s.device.id, int(s.data[0, 0])) for s in shards] == [(0, 0), (1, 2), (2, 1), (3, 3)]
with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank promotion"):
    x + x[0]
with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="strict"):
    x + jnp.ones(4)
with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="strict"):
    (x > 0) + 1
with jax.numpy_dtype_promotion("strict"):
    assert jnp.power(x > 0, 2).sum() == ((x > 0) ** 2).sum() == 7
    assert jnp.ones(()) ** jnp.int32(2) == 1
    with pytest.raises(ValueError, match="strict"):
        jnp.pow(2, x > 0)
assert jax.dtypes.result_type(1.0, jnp.int8, return_weak_type_flag=True) == ("float64", True)
assert jax.dtypes.result_type(float, "float16", return_weak_type_flag=True) == ("float16", False)
with jax.debug_nans(True), pytest.raises(FloatingPointError):
    jnp.log(-1.0)

assert importlib.util.find_spec("jax.nothing") is None
with pytest.raises(AttributeError, match="refnn lacks jax.numpy.nothing"):
    jnp.nothing
with pytest.raises(ImportError, match="refnn lacks haiku.nothing"):
    from haiku import nothing
with pytest.raises(ImportError, match="refnn lacks jax.numpy.fft: it has no complex"):
    import jax.numpy.fft
with pytest.raises(NotImplementedError, match="refnn lacks JAX's internal jax.lax.add_p"):
    jax.lax.add_p.bind(1, 2)

import jmp, optax
assert optax.adam is refnn.optim.adam
with pytest.raises(AttributeError, match="pip install --no-deps optax absl-py$"):
    optax.lion
with pytest.raises(ImportError, match="The page on Trax programs"):
    import trax.nothing
from trax.layers.assert_shape import assert_shape
from trax import layers as tl
assert tl.assert_shape is assert_shape is refnn.stack.assert_shape
assert jmp.get_policy("p=f32,c=f16,o=f32").compute_dtype == jnp.float16
jax.debug.print("{} {last}", x[0], last="done")
"""


def test_install(python):
    done = python(INSTALLED, "program.py")
    assert (done.stdout, done.stderr) == ("[0 1 2 3] done\n", "")


def test_install_under_refnn_run_keeps_its_options(run):
    text = "import refnn.compat; refnn.compat.install(); import optax, jax; jax.numpy.ones(1)[2]"
    assert "IndexError" in run(text, "--strict", "program.py").stderr


def test_an_installed_optax_and_another_sitecustomize_are_kept(run, tmp_path, monkeypatch):
    (tmp_path / "optax.py").write_text("import jax; print('own optax', jax.__version__)")
    (tmp_path / "sitecustomize.py").write_text("print('own site', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":" if sys.platform != "win32" else ";")
    assert run("import optax", "program.py").stdout == "own site\n" * 2 + "own optax 0.10.2\n"


CHECKED = """import threading, jax, jax.numpy as jnp
thread = threading.Thread(target=lambda: jnp.sin(1.0))
thread.start(), thread.join()
def step(carry, x):
    return carry + jnp.exp(x), None
jax.jit(lambda xs: jax.lax.scan(step, 0.0, xs))(jnp.arange(3.0))
print("ended")
"""


def test_check_finds_nothing_wrong_with_cpu(run):
    done = run(CHECKED, "--check", "cpu", "program.py")
    assert (done.returncode, done.stdout) == (0, "ended\n")
    assert done.stderr.startswith("PASSED on cpu")


def test_check_blames_the_programs_own_lines(run, tmp_path):
    (tmp_path / "mine.py").write_text(FAULTY)
    done = run(CHECKED, "--check", "mine:Faulty", "program.py")
    assert (done.returncode, done.stdout) == (1, "ended\n")
    first, second = done.stderr.split("FAILED on faulty: ")[1:]
    assert first.startswith("sin") and "program.py:2" in first
    assert second.startswith("exp") and "program.py:5\n    return carry + jnp.exp(x)" in second
    assert (tmp_path / "refnn-diff.safetensors").exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "Name a program"),
        ("--backend none program.py", "no backend named 'none'"),
        ("--check cpu --backend reference program.py", "leave --backend out"),
        ("--check cpu program.py", "nothing was compared"),
    ],
)
def test_wrong_usage(run, words, complaint):
    done = run("", *words.split())
    assert done.returncode == 2 and complaint in done.stderr


@pytest.mark.parametrize("framework", ["jax", "haiku"])
def test_every_name_in_the_tables_exists(framework):
    for module in hook.table(framework):
        assert all(fetch() is not NotImplemented for fetch in hook.names(module).values())


def test_the_table_of_coverage_is_current(python):
    table = python("", str(ROOT / "tests/libraries/coverage_table.py")).stdout
    page = (ROOT / "docs/run.md").read_text("utf-8")
    assert "jax.numpy" in table
    assert table in page, "run `python tests/libraries/coverage_table.py --write`"


STRUCTURES = """
import collections, jax
Point = collections.namedtuple("Point", "x y")
print(jax.tree.structure({"a": (1,), "b": [None, Point(1, collections.OrderedDict(k=2))]}))
x, scaled = jax.numpy.ones(1), jax.pmap(lambda x, n: x * n, static_broadcasted_argnums=1)
print(scaled.lower(x, 3).compile()(x))
"""


def test_structures_print_and_pmap_compiles_as_in_jax(run):
    inner = "CustomNode(namedtuple[Point], [*, CustomNode(OrderedDict[('k',)], [*])])"
    printed = run(STRUCTURES, "program.py").stdout.splitlines()
    assert printed == [f"PyTreeDef({{'a': (*,), 'b': [None, {inner}]}})", "[3.]"]


PICKLED = """
import pathlib, pickle, sys, jax, refnn
key, struct = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
assert type(key) is refnn.Array and struct == jax.ShapeDtypeStruct((2,), "int8")
print(key.dtype, jax.jit(jax.random.key_data)(key), jax.lax.dtype(struct.dtype))
"""


def test_a_key_that_jax_has_pickled(run):
    done = run(PICKLED, "program.py", str(ROOT / "tests/jax_0_10_2.pkl"))
    assert (done.stdout, done.stderr) == ("key<fry> [0 3] int8\n", "")


PICKLING = """
import pathlib, pickle, haiku as hk, jax, jax.numpy as jnp, numpy as np
params = hk.data_structures.to_immutable_dict({"m": {"w": jnp.arange(6.0).reshape(2, 3).T}})
saved = params, jnp.ones(1, "bfloat16"), jnp.full(2, 0.5), jax.random.key(3)
if not (file := pathlib.Path("saved.pkl")).exists():
    file.write_bytes(pickle.dumps(saved))
params, half, weak, key = pickle.loads(file.read_bytes())
assert all(isinstance(x, jax.Array) for x in (params["m"]["w"], half, weak, key))
print(params["m"]["w"].tolist(), half.dtype, weak.weak_type, key.dtype, jax.random.key_data(key))
"""
UNPICKLED = "[[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]] bfloat16 True key<fry> [0 3]\n"
WIDE = """
import refnn
refnn.checkpoint.save("wide", np.float64([0.1]))
assert pickle.loads(pickle.dumps(refnn.checkpoint.load("wide"))).tolist() == [0.1]
"""


def test_a_programs_pickle_names_what_jax_has(run, tmp_path):
    done = run(PICKLING + WIDE, "program.py")
    assert (done.stdout, done.stderr) == (UNPICKLED, "")
    assert b"refnn" not in (tmp_path / "saved.pkl").read_bytes()
    params, *_, key = checkpoint.load_haiku(tmp_path / "saved.pkl")
    assert (params["m"]["w"].tolist(), key.tolist()) == ([[0, 3], [1, 4], [2, 5]], [0, 3])


@pytest.mark.skipif(not find_spec("haiku"), reason="needs the real Haiku")
def test_the_real_jax_reads_a_programs_pickle(run, python):
    assert run(PICKLING, "program.py").stdout == python(PICKLING, "program.py").stdout == UNPICKLED
