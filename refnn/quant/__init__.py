"""Networks whose weights and activations have a few bits, or one, with Larq's names and numbers.

functions   the sign and its kin
base        what a quantizer is: values, and a made-up slope
quantizers  the usual ones
training    clipping latent weights, and counting flips
"""

from refnn.quant.base import Quantizer
from refnn.quant.functions import hard_tanh, heaviside, leaky_tanh, sign
from refnn.quant.quantizers import (
    ApproxSign,
    DoReFa,
    FakeQuant,
    MagnitudeAwareSign,
    NoOp,
    SteHeaviside,
    SteSign,
    SteTern,
    SwishSign,
    get_quantizer,
)
from refnn.quant.training import FlipRatio, WeightClip

__all__ = [
    "ApproxSign",
    "DoReFa",
    "FakeQuant",
    "FlipRatio",
    "MagnitudeAwareSign",
    "NoOp",
    "Quantizer",
    "SteHeaviside",
    "SteSign",
    "SteTern",
    "SwishSign",
    "WeightClip",
    "get_quantizer",
    "hard_tanh",
    "heaviside",
    "leaky_tanh",
    "sign",
]
