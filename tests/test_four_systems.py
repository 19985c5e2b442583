"""The example of four systems learns, and each of the four really is at work in it."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import refnn


@pytest.fixture
def example():
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / "four_systems.py"))


class Spy(refnn.backends.Backend):
    """The reference kernels, with a note of the operands of every product."""

    name = "spy"

    def __init__(self):
        self.products = []

    def kernel(self, op):
        kernel = refnn.backends.get("reference").kernel(op)

        def noting(*operands, **params):
            self.products.append(operands)
            return kernel(*operands, **params)

        return noting if op == "matmul" else kernel


def first_step(example, loss_scale):
    """The weights before and after one step, and the new loss scale."""
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((64, 7), np.float32), rng.integers(10, size=64, dtype=np.int32)
    weights, _ = example["objective"].init(refnn.stack.signature(batch), refnn.random.PRNGKey(0))
    moments, scale = example["optimizer"].init(weights), loss_scale
    after, _, scale = example["step"](weights, moments, scale, batch)
    return refnn.tree.leaves(weights), refnn.tree.leaves(after), scale.loss_scale


def test_it_reaches_97_percent(example, capsys):
    example["main"]()
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 97


def test_products_are_of_float16_chunks_and_binary_weights(example):
    with refnn.use_backend(spy := Spy()):
        before, after, _ = first_step(example, refnn.mixed_precision.DynamicLossScale(1.0))
    # Only the latent weights are float32, and they are far from binary.
    assert all(w.dtype == np.float32 and (w != old).any() for w, old in zip(after, before))
    assert all(abs(w).max() < 1 for w in after if w.ndim == 2)

    operands = [x for product in spy.products for x in product]
    assert {x.dtype for x in operands} == {np.dtype(np.float16)}
    for kernel_shape in [(7, 256), (256, 10)]:
        assert {value for x in operands if x.shape == kernel_shape for value in x.flat} == {-1, 1}
    # `init` runs each module on one chunk too, so no product ever has the batch's 64 rows.
    assert {size for x in operands for size in x.shape} == {example["CHUNK_SIZE"], 7, 256, 10}


def test_a_scale_that_overflows_float16_skips_the_step(example):
    before, after, scale = first_step(example, refnn.mixed_precision.DynamicLossScale(2.0**30))
    assert all((w == old).all() for w, old in zip(after, before))
    assert scale == 2.0**29
