"""What the convolutions' clauses leave out: messages, printing, and the operations they use."""

import inspect

import pytest

import refnn as hk
from refnn import numpy as jnp
from refnn.lax import conv_general_dilated

MISTAKES = {
    r"(?s)rank in \[4, 5\].*\(4, 4\).*'conv3_d'": lambda x: hk.Conv3D(1, 1)(x[0, ..., 0]),
    r"(?s)spans \(5, 5\).*\(4, 4\).*'conv2_d'": lambda x: hk.Conv2D(1, 5, padding="VALID")(x),
    "must divide both the 3 channels": lambda x: hk.Conv2D(4, 1, feature_group_count=2)(x),
    "between 7 and 8.*asks for 9": lambda x: hk.Conv2DTranspose(1, 3, 2, output_shape=9)(x),
    r"strides must be 2 positive": lambda x: hk.Conv2D(1, 1, stride=0)(x),
    "stride must be positive": lambda x: hk.Conv2DTranspose(1, 1, stride=0)(x),
    "pair for each of the 2 spatial": lambda x: hk.DepthwiseConv2D(1, 1, padding=(1, 1))(x),
    r"Write \(1, 2, 2, 1\) .* or \(1, 1, 2, 2\)": lambda x: hk.max_pool(x, (2, 2), 1, "VALID"),
    "at most 4 positive sizes": lambda x: hk.max_pool(x, [1] * 5, 1, "SAME"),
    r"takes images \[N, H, W, C\]": lambda x: hk.nets.ResNet18(2)(x[0], True),
    "must name each of the 4 axes": lambda x: conv_general_dilated(
        x, x, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHHC")
    ),
    "batch of 1 can't be split": lambda x: conv_general_dilated(
        x, x, (1, 1), "SAME", batch_group_count=2
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained(message):
    with hk.new_context(rng=0), pytest.raises(ValueError, match=message):
        MISTAKES[message](jnp.ones([1, 4, 4, 3]))


def test_a_fixed_rank_has_its_own_signature():
    general, fixed = (inspect.signature(cls).parameters for cls in (hk.ConvND, hk.Conv2D))
    assert ["num_spatial_dims", *fixed] == list(general)
    assert fixed["data_format"].default == "NHWC"
    with hk.new_context():
        assert repr(hk.Conv2D(4, 3)) == "Conv2D(output_channels=4, kernel_shape=3)"
        assert hk.Conv1D(4, 3).data_format == "NWC"
        assert hk.Conv1D(4, 3, 1, 1, "SAME", True, None, None, "NCW").channel_index == 1


@pytest.mark.parametrize(
    ("padding", "expected"), [("VALID", ["conv", "add"]), ("SAME", ["unslice", "conv", "add"])]
)
def test_channels_last_needs_no_other_operation(padding, expected):
    model, x = hk.transform(lambda x: hk.Conv2D(2, 3, padding=padding)(x)), jnp.ones([1, 4, 4, 3])
    program = hk.make_program(model.apply)(model.init(hk.random.PRNGKey(0), x), None, x)
    assert [equation.op.name for equation in program.equations] == expected


def test_pooled_sums_of_small_integers_widen():
    image = jnp.full((1, 2, 2, 1), 200, "uint8")
    assert (hk.stack.SumPool()(image).item(), hk.stack.AvgPool()(image).item()) == (800, 200)
