"""The cpu backend's convolutions, however they are cut, and with what the compiler joins them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refnn
from refnn import lax
from refnn import numpy as jnp
from refnn.backends.cpu import compiler
from refnn.backends.cpu.compiler import tiling
from refnn.backends.cpu.kernels import im2col
from refnn.backends.cpu.kernels.blocks import TILE


def numbers(*shape, seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def convolve(x, w, strides=None, padding="SAME", **options):
    spatial = "HWD"[: x.ndim - 2]
    layout = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    strides = strides or (1,) * len(spatial)
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def with_gradients(function, spoil=lambda g: g):
    def both(*args):
        y, pull = refnn.vjp(function, *args)
        return y, pull(jnp.asarray(spoil(numbers(*y.shape, seed=2))))

    return both


def check(function, *args):
    """Compare it with the reference, eagerly and compiled, and return the steps that it became."""
    args, programs, generate = [*map(jnp.asarray, args)], [], compiler.generate
    with refnn.use_backend("reference"):
        expected = function(*args)
    with refnn.use_backend("cpu"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "generate", lambda x: programs.append(x) or generate(x))
        for run in (function, refnn.jit(function)):
            refnn.tree.map(np.testing.assert_array_equal, run(*args), expected)
    return [step.op for step in programs[-1].steps]


def counts(least, most):
    return st.integers(least, most)


AXIS = st.tuples(counts(0, 9), counts(1, 3), counts(1, 3), counts(1, 2), counts(0, 4), counts(0, 4))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    axes=st.lists(AXIS, min_size=1, max_size=3),
    sizes=st.tuples(counts(0, 5), counts(1, 3), st.sampled_from([1, 2, 17]), counts(1, 2)),
    strided=st.booleans(),
    rows=st.sampled_from([1, 7, 512]),
)
def test_any_cut_gives_the_references_result(axes, sizes, strided, rows):
    extra, window, strides, dilation, *padding = zip(*axes)
    batch, groups, inputs, outputs = sizes
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilation)]
    image = [max(1, span + n - a - b) for span, n, a, b in zip(spans, extra, *padding)]
    options = {"rhs_dilation": dilation, "feature_group_count": groups}
    function = with_gradients(
        lambda x, w: convolve(x, w, strided and strides, [*zip(*padding)], **options)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(im2col, "MIN_ROWS", rows)
        patch.setattr(im2col, "_PATCH_BLOCK", rows)
        im2col.pieces.cache_clear()
        try:
            check(
                function,
                numbers(batch, *image, groups * inputs),
                numbers(*window, inputs, groups * outputs, seed=1),
            )
        finally:
            im2col.pieces.cache_clear()


@pytest.mark.parametrize("spoiled", [None, "x", "w", "g"])
@pytest.mark.parametrize("padding", [1, 3])  # with 3, some windows see only zeros
def test_both_gradients_are_one_step_and_an_infinity_spoils_no_more(spoiled, padding):
    def spoil(x, name="g"):
        x.flat[0] = np.inf if name == spoiled else 1
        return x

    function = with_gradients(lambda x, w: convolve(x, w, padding=[(padding, padding)] * 2), spoil)
    steps = check(
        function, spoil(numbers(2, 5, 4, 3), "x"), spoil(numbers(3, 3, 3, 2, seed=1), "w")
    )
    assert steps == ["conv", "conv_grads"]


def test_gradients_of_two_convolutions_with_one_cotangent_are_not_mixed_up():
    function = with_gradients(lambda x, w, u, v: convolve(x, w) + convolve(u, v) + convolve(x, v))
    shapes = [(2, 5, 4, 3), (3, 3, 3, 2)] * 2
    assert "conv_grads" in check(function, *[numbers(*s, seed=i) for i, s in enumerate(shapes)])


@pytest.mark.parametrize("window, strides", [((3, 3), (1, 1)), ((5, 2), (2, 3)), ((2, 1), (1, 1))])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_wide_images_of_few_channels_are_read_in_strips(monkeypatch, window, strides, padding):
    strips, calls = im2col.Reader.strips, []
    monkeypatch.setattr(im2col.Reader, "strips", lambda *args: calls.append(0) or strips(*args))
    function = with_gradients(lambda x, w: convolve(x, w, strides, padding))
    check(function, numbers(3, 9, 53, 3), numbers(*window, 3, 5, seed=1))
    assert calls


def normed(x, w, u, shift):
    """Two convolutions with norms and activations, as a trained network has them."""
    h = refnn.nn.relu((convolve(x, w, (2, 1)) - shift) * 2 + shift[0, 0, 0])
    return h, jnp.maximum(convolve(h, u) + h, -3)


@pytest.mark.parametrize("batch", [4, 7])  # 4 is also the kernels' height, and the channels' count
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int32])
def test_images_go_through_convolutions_and_activations_a_few_at_a_time(monkeypatch, batch, dtype):
    monkeypatch.setattr(tiling, "_UNCACHED", TILE)
    args = (
        numbers(batch, 200, 350, 2),
        numbers(4, 1, 2, 4),
        numbers(4, 2, 4, 4),
        numbers(1, 1, 1, 4),
    )
    assert check(normed, *[x.astype(dtype) for x in args]).count("fusion") == 1


def test_images_are_not_written_over_an_argument_that_is_still_to_be_read(monkeypatch):
    monkeypatch.setattr(tiling, "_UNCACHED", TILE)

    def f(x, w, b):
        doubled = jnp.concatenate([x[4:], x[:4]]) * 2
        wider, h = doubled * b, convolve(x, w) + 1
        y = convolve(h, w) + doubled
        return doubled, h.sum(0), y.sum(0), (wider + y.max()).sum(0)

    check(f, numbers(8, 96, 96, 16), numbers(1, 1, 16, 16), numbers(2, 1, 1, 1, 1))


def test_an_array_may_be_both_images_and_a_kernel(monkeypatch):
    monkeypatch.setattr(tiling, "_UNCACHED", 1)
    monkeypatch.setattr(
        tiling, "_runs_of_images", lambda *_: [((slice(i, i + 1),), (1,)) for i in range(4)]
    )

    def f(x, y):
        return (convolve(x, y := y + 1) + 1) * y, convolve(y, y) - 1, convolve(x * 2, x) - 1

    assert "fusion" in check(f, numbers(4, 4, 4, 4), numbers(4, 4, 4, 4, seed=1))
