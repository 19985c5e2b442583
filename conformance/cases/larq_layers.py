"""The quantized layers that have outputs and gradients recorded from Larq."""

from typing import Any, NamedTuple


class Layer(NamedTuple):
    kind: str
    input_shape: tuple[int, ...]
    sizes: tuple[int, ...]  # the leading arguments: the outputs or the multiplier, and the window
    options: dict[str, Any]  # by refnn's names


def layer(kind, input_shape, *sizes, inputs="ste_sign", kernel="ste_sign", **options):
    quantizers = {"input_quantizer": inputs, "kernel_quantizer": kernel}
    return Layer(kind, input_shape, sizes, quantizers | options)


LAYERS = {
    "linear": layer("QuantLinear", (3, 7), 4),
    "real inputs": layer("QuantLinear", (2, 3, 5), 4, inputs=None, kernel="approx_sign"),
    "scaled": layer("QuantLinear", (3, 6), 4, inputs="swish_sign", kernel="magnitude_aware_sign"),
    "ternary": layer("QuantLinear", (3, 6), 4, inputs="dorefa_quantizer", kernel="ste_tern"),
    "1d": layer("QuantConv1D", (2, 7, 3), 2, 3, rate=2, pad_values=1.0),
    "2d": layer("QuantConv2D", (2, 4, 5, 2), 3, 3),
    "2d strided": layer("QuantConv2D", (1, 6, 5, 2), 2, 3, stride=2, pad_values=-0.5),
    "2d scaled": layer(
        "QuantConv2D", (1, 4, 4, 2), 3, 2, inputs="ste_heaviside", kernel="magnitude_aware_sign"
    ),
    "3d": layer("QuantConv3D", (1, 3, 3, 3, 2), 2, 2, pad_values=1.0),
    "depthwise": layer("QuantDepthwiseConv2D", (1, 4, 4, 3), 2, 3, pad_values=1.0),
    "transposed": layer("QuantConv2DTranspose", (1, 3, 2, 3), 2, 3, stride=2),
}
