"""What the spec leaves open: error wording, transformations, devices, and the digits example."""

import asyncio
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import refnn
from refnn import backends, mixed_precision, optim
from refnn import numpy as jnp
from refnn.backends.interface import Backend
from refnn.mixed_precision import DynamicLossScale, LossScale, LossScaleOptimizer, Policy
from refnn.mixed_precision.skip_warning import DEVICE_INTERVAL, PATIENCE, warn_if_stalled
from refnn.modules.hooks import METHOD_INTERCEPTORS
from refnn.variables import Variable

HALF = Policy("float32", "float16", "float32")


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: Policy("float32", "int8", "float32"), ValueError, "compute_dtype"),
        (lambda: mixed_precision.parse_policy(HALF), TypeError, "takes a text"),
        (lambda: mixed_precision.set_policy(refnn.Linear, "f16"), TypeError, "parse_policy"),
        (lambda: mixed_precision.set_policy(dict, HALF), TypeError, "class of modules"),
        (lambda: mixed_precision.StaticLossScale("big"), ValueError, "positive number"),
        (lambda: mixed_precision.select_tree(True, {"w": 1.0}, {"w": 1}), TypeError, r"a\['w'\]"),
        (lambda: LossScaleOptimizer(optim.sgd(1.0)), TypeError, r"Optimizer\(transformation\)"),
        (lambda: LossScaleOptimizer(optim.SGD(1.0), 128), ValueError, "dynamic=False"),
    ],
)
def test_errors_name_the_repair(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_the_last_policy_takes_its_interceptor_with_it():
    with mixed_precision.push_policy(refnn.Linear, HALF):
        assert METHOD_INTERCEPTORS
    assert not METHOD_INTERCEPTORS


def test_clearing_under_an_interceptor_leaves_it_in_force():
    calls = []
    mixed_precision.set_policy(refnn.Linear, HALF)
    with refnn.intercept_methods(lambda f, args, kwargs, _: calls.append(f(*args, **kwargs))):
        mixed_precision.clear_policy(refnn.Linear)
        refnn.transform(lambda: refnn.Module()).init(None)
    assert calls == [None]
    assert not METHOD_INTERCEPTORS


def test_tasks_keep_their_policies_apart():
    async def task(policy):
        mixed_precision.set_policy(refnn.Linear, policy)
        await asyncio.sleep(0)
        return mixed_precision.get_policy(refnn.Linear)

    async def main():
        return await asyncio.gather(*map(task, policies))

    policies = [HALF, HALF.with_output_dtype("float16")]
    assert asyncio.run(main()) == policies
    assert mixed_precision.get_policy(refnn.Linear) is None


def test_a_scale_passes_through_scan_vmap_and_eval_shape():
    def history(finite):
        return refnn.scan(lambda s, ok: (s.adjust(ok), None), DynamicLossScale(8), finite)[0]

    finite = jnp.asarray([[True, False], [False, False]])
    assert refnn.vmap(history)(finite).loss_scale.tolist() == [4, 2]
    assert refnn.eval_shape(history, finite[0]).counter.dtype == np.int32


def test_a_step_that_raises_leaves_the_scale_alone():
    known, other, optimizer = Variable(1.0), Variable(1.0), LossScaleOptimizer(optim.SGD(1.0))
    optimizer.build([known])
    with pytest.raises(ValueError, match="other variables"):
        optimizer.apply_gradients([(np.inf, other)])
    assert float(optimizer.loss_scale) == 2**15


def test_a_skipped_step_neither_branches_nor_loops():
    w, optimizer = Variable(1.0), LossScaleOptimizer(optim.Adam(1.0), LossScale())
    program = refnn.make_program(lambda: optimizer.minimize(lambda: w * w, [w]))()
    assert not [e for e in program.equations if isinstance(e.op, refnn.transforms.callback.Control)]


def test_the_warning_comes_at_the_hundredth_skip_on_the_host():
    scale, step = DynamicLossScale(1, skips=98), refnn.jit(lambda s: s.adjust(False))
    with warnings.catch_warnings(), refnn.use_backend("cpu"):
        warnings.simplefilter("error")
        scale = step(scale)
        with pytest.raises(RuntimeWarning, match="lower the minimum"):
            step(scale)


def test_a_device_is_rarely_waited_for():
    class Device(Backend):
        waits = 0

        def to_host(self, buffer):
            self.waits += 1
            return np.asarray(buffer[0])

    device, steps = Device(), 4 * DEVICE_INTERVAL
    look = warn_if_stalled.kernel(device)
    with pytest.warns(RuntimeWarning, match=str(PATIENCE)) as caught:
        assert [look((skips,))[0] for skips in range(steps)] == list(range(steps))
    assert (len(caught), device.waits) == (1, 4)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_the_kernel_of_each_product_is_handed_16_bits(half):
    reference, seen = backends.get("reference"), []

    class Spy(Backend):
        name = "spy"

        def kernel(self, op):
            def matmul(*operands, **params):
                seen.append({x.dtype.name for x in operands})
                return reference.kernel(op)(*operands, **params)

            return matmul if op == "matmul" else reference.kernel(op)

    model, x = refnn.transform(lambda x: refnn.nets.MLP([4, 2])(x)), jnp.ones((2, 3))
    params = model.init(0, x)
    gradient = refnn.grad(lambda params, x: (model.apply(params, None, x) ** 2).sum())
    policy = Policy("float32", half, "float32")
    with refnn.use_backend(Spy()), mixed_precision.push_policy(refnn.nets.MLP, policy):
        gradient(params, x)
        refnn.jit(gradient)(params, x)
    assert seen == [{half}] * 10


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_digits_trains_in_16_bits(precision):
    script = Path(__file__).parent.parent / "examples" / "digits.py"
    command = [sys.executable, script, "--precision", precision, "--epochs", "5"]
    output = subprocess.check_output(command, text=True)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) > 85
