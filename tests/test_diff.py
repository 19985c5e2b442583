"""`conformance.diff` and `refnn diff`."""

import inspect
import itertools
import shlex
import subprocess
import sys

import numpy as np
import pytest

import refnn as hk
from refnn import backends, conformance
from refnn import numpy as jnp
from refnn import stack as tl
from refnn.cli import main
from refnn.conformance import vectors
from refnn.conformance.cases.models import MODELS, Framework, Training, unflatten
from refnn.conformance.operations.samples import draw, dtypes
from refnn.conformance.runner.diff import Checker
from refnn.conformance.runner.serialization import load_call, save_call
from refnn.ops import catalog

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


class Mine(backends.Backend):
    name = "mine"

    def __init__(self, **kernels):
        self.kernel = kernels.get


def off(function):
    return lambda *xs: function(*xs) * np.float32(1.001)


class Block(hk.Module):
    def __call__(self, x):
        return jnp.tanh(hk.Linear(4)(x))


NETWORK = hk.transform(lambda x: Block("second")(Block("first")(x)).sum())
PARAMS = NETWORK.init(hk.random.PRNGKey(0), X)
TANH_LINE = inspect.getsourcelines(Block.__call__)[1] + 1


@pytest.mark.parametrize("wrap", [lambda f: f, hk.jit, hk.remat], ids=["eager", "jit", "remat"])
def test_it_finds_the_first_wrong_call_with_its_module_and_line(wrap):
    calls = itertools.count()
    backend = Mine(tanh=lambda x: off(np.tanh)(x) if next(calls) else np.tanh(x))
    found = conformance.diff(wrap(lambda x: NETWORK.apply(PARAMS, None, x)), X, backend=backend)
    assert (found.operation, found.path, found.backward) == ("tanh", "second", False)
    assert (found.file, found.line) == (__file__, TANH_LINE)
    assert "12 of 12 elements out of bounds" in str(found)
    assert "return jnp.tanh(hk.Linear(4)(x))" in str(found)


def test_a_fault_in_the_backward_pass_is_blamed_on_the_forward_line():
    found = conformance.diff(
        hk.grad(NETWORK.apply), PARAMS, None, X, backend=Mine(subtract=off(np.subtract))
    )
    assert (found.operation, found.path, found.backward) == ("subtract", "second", True)
    assert found.line == TANH_LINE


def test_it_looks_inside_a_composite_a_loop_and_a_stack_layer():
    backend = Mine(exp=off(np.exp))
    assert conformance.diff(hk.nn.softmax, X, backend=backend).operation == "exp"
    loop = lambda: hk.scan(lambda total, x: (total + jnp.exp(x), None), jnp.zeros(4), jnp.array(X))
    assert conformance.diff(loop, backend=backend).operation == "exp"
    found = conformance.diff(tl.Serial(tl.Relu(), tl.Softmax(), name="head"), X, backend=backend)
    assert found.path == "head/1:Softmax"


@pytest.mark.parametrize("name", MODELS)
def test_it_finds_nothing_in_a_training_step_on_cpu(name):
    training = Training(MODELS[name], Framework(hk, hk, jnp, hk.optim), jit=True)
    batch = unflatten(vectors.load(f"model_{name}"))["batch"]
    checker = Checker(backends.get("cpu"), backends.get("reference"))
    assert checker.run(lambda: [*itertools.islice(training.run(batch), 2)]) is None
    assert checker.count > 100


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: 1 // 0, "raised ZeroDivisionError"),
        (lambda x: None, "returned object"),
        (lambda x: np.negative(x, dtype=np.float64), "returned float64"),
        (lambda x: -x.T, "type rule says"),
        (lambda x: np.negative(x, out=x), "changed an argument"),
    ],
)
def test_other_ways_to_go_wrong(kernel, message):
    def careful():
        try:
            return -(jnp.array(X) + 0)
        except Exception:
            return None

    found = conformance.diff(careful, backend=Mine(negative=kernel))
    assert message in found.message
    np.testing.assert_array_equal(found.inputs, [X])


def test_the_users_own_error_is_raised():
    with pytest.raises(IndexError):
        conformance.diff(lambda: jnp.array(X)[jnp.array([7])], backend="cpu")


def test_a_subnormal_argument_may_be_read_as_zero():
    backend = Mine(log=np.errstate(all="ignore")(lambda x: np.log(np.where(x < 1e-38, 0, x))))
    assert conformance.diff(jnp.log, np.float32([1e-40, 2]), backend=backend) is None


def test_against_another_backend():
    wrong = Mine(tanh=off(np.tanh))
    assert conformance.diff(jnp.tanh, X, backend=wrong, against=wrong) is None
    assert conformance.diff(jnp.tanh, X, backend="cpu", against=wrong).operation == "tanh"


def test_every_call_comes_back_from_a_file_as_it_was(tmp_path):
    for name in catalog():
        dtype = dtypes(name)[:4][-1]
        for sample in draw(name, dtype, "strided", np.random.default_rng(0))[:3]:
            save_call(sample, tmp_path / "call")
            op, args, params = load_call(tmp_path / "call")
            assert (op, params) == (sample.op, sample.params)
            layout = lambda xs: [(x.dtype, x.shape, x.strides, x.tobytes()) for x in xs]
            assert layout(args) == layout(sample.args)


MODEL = """
import numpy as np
from refnn import backends, numpy as jnp

class Careless(backends.Backend):
    name = "careless"

    def kernel(self, op):
        return {"exp": lambda x: np.exp(x).ravel("K").reshape(x.shape)}.get(op)

def main():
    x = jnp.exp(jnp.arange(6.0).reshape(2, 3))
    return jnp.exp(x.T / 100)

def idle():
    pass

def broken():
    raise KeyError("mine")

def needy(x):
    pass

class Crashing(backends.Backend):
    name = "crashing"

    def kernel(self, op):
        def fatal_exp(x):
            __import__("os").abort()

        return {"exp": fatal_exp}.get(op)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    sys.modules.pop("my_model", None)


def test_the_command_saves_the_call_and_its_rerun_fails_alike(folder):
    def command(words):
        done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines()

    status, lines = command(["refnn", "diff", "my_model:main", "--backend", "my_model:Careless"])
    assert (status, lines[0]) == (1, "FAILED on careless: exp, at call 2 of a kernel")
    assert lines[3].endswith("my_model.py:13")
    status, again = command(shlex.split(lines[-1].removeprefix("Rerun: ")))
    assert (status, again[1:]) == (1, lines[1:3])
    assert main(["diff", "refnn-diff.safetensors", "--backend", "cpu"]) == 0


def test_a_crash_shows_the_kernel_and_the_users_line(folder):
    words = ["refnn", "diff", "my_model:main", "--backend", "my_model:Crashing"]
    done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
    assert done.returncode != 0
    assert "in fatal_exp" in done.stderr
    assert 'my_model.py", line 12 in main' in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("my_model:mian", "Did you mean main? It has: broken, idle, main"),
        ("my_model", "module:function"),
        ("my_modle:main", "no module or file 'my_modle'"),
        ("./my_model.py:idle", "nothing was compared"),
        ("my_model:idle", "nothing was compared"),
        ("my_model:broken", "KeyError: 'mine'"),
        ("my_model:needy", "no arguments"),
        ("my_model:main --backend cup", "reference, cpu"),
        ("my_model:main --save absent/x", "No such file"),
        ("text", "Name a file that `refnn diff` has saved"),
        ("weights", "holds no call"),
    ],
)
def test_wrong_usage_exits_2(folder, capsys, arguments, complaint):
    (folder / "text").write_text("not safetensors")
    hk.checkpoint.save(folder / "weights", PARAMS)
    assert main(["diff", *arguments.split()]) == 2
    assert complaint in capsys.readouterr().err
