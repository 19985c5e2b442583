"""refnn 0.1.0 kept the averages of 16-bit values in 16 bits. Its files must still resume.

Each was written after one step on [[2], [4]], with decays of 0.5, and is never to be written again.
"""

from pathlib import Path

import numpy as np
import pytest

import refnn as hk
from refnn import checkpoint, optim, tree, variables
from refnn import numpy as jnp

STATE = Path(__file__).with_name("state_in_16_bits.safetensors")
ADAM = Path(__file__).with_name("adam_in_16_bits.safetensors")
DTYPES = ["float16", "bfloat16"]

OPTIMIZER = optim.chain(
    optim.adam(0.5, 0.5, 0.5, eps=1e-4),
    optim.rmsprop(0.5, 0.5, eps=1e-4, centered=True, momentum=0.5),
)


@hk.transform_with_state
def model(x):
    return hk.SpectralNorm()(hk.BatchNorm(False, False, 0.5)(x, True))


def inputs(dtype):
    return jnp.array([[2.0], [4.0]], dtype)


def fresh(dtype):
    return {"layers": model.init(0, inputs(dtype))[1], "optimizer": OPTIMIZER.init(inputs(dtype))}


def float_dtypes(state):
    return {x.dtype.name for x in tree.leaves(state)} - {"int32"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widened", [True, False], ids=["like", "as_stored"])
@pytest.mark.parametrize(
    "run",
    [
        lambda step, state: step(state),
        lambda step, state: hk.jit(step)(state),
        lambda step, state: hk.scan(lambda state, _: (step(state), None), state, length=1)[0],
    ],
    ids=["eager", "jit", "scan"],
)
def test_a_tree_resumes_in_float32(dtype, widened, run):
    def step(state):
        return {
            "layers": model.apply({}, state["layers"], None, inputs(dtype))[1],
            "optimizer": OPTIMIZER.update(inputs(dtype), state["optimizer"])[1],
        }

    def as_stored(name):
        return tree.map(lambda x: x.astype(name) if x.dtype == "float32" else x, fresh(name))

    like = {name: (fresh if widened else as_stored)(name) for name in DTYPES}
    state = checkpoint.load(STATE, like=like)[dtype]
    assert float_dtypes(state) == {"float32" if widened else dtype}
    state = run(step, state)
    assert float_dtypes(state) == {"float32"}
    mean, adam = state["layers"]["batch_norm/~/mean_ema"], state["optimizer"][0][0]
    assert [mean[name].item() for name in ("counter", "hidden", "average")] == [2, 2.25, 3]
    assert (adam.mu.tolist(), adam.nu.tolist()) == ([[1.5], [3]], [[3], [12]])


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("stage", [lambda f: f, hk.jit], ids=["eager", "jit"])
def test_an_optimizer_object_resumes_in_float32(built, stage):
    x = inputs("bfloat16")
    w, adam = variables.Variable(0 * x, name="w"), optim.Adam(0.5, 0.5, 0.5, eps=1e-4)
    if built:
        adam.build([w])
    checkpoint.Checkpoint(w=w, optimizer=adam).restore(ADAM)
    stage(lambda: adam.apply_gradients([(x, w)]))()
    nu = adam.state_variables()["state/0/nu/w"].numpy()
    assert (nu.dtype, nu.tolist(), w.numpy().tolist()) == (np.float32, [[3], [12]], [[1], [3]])
