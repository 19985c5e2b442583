"""Every operation that a backend can have a kernel for.

`catalog` lists them, and `Primitive` and `Elementwise` add your own. The built-in ones are strict
about dtypes and layouts, and are meant to be called through `refnn.numpy` and the layers.
"""

from refnn.backends.reference import KERNELS
from refnn.core.operation import Operation
from refnn.ops.bits import pack_bits as pack_bits
from refnn.ops.bits import xnor_matmul as xnor_matmul
from refnn.ops.composite import Composite, Trainable
from refnn.ops.composites import adam_update as adam_update
from refnn.ops.composites import attention as attention
from refnn.ops.composites import batch_norm as batch_norm
from refnn.ops.composites import dropout as dropout
from refnn.ops.composites import gelu as gelu
from refnn.ops.composites import layer_norm as layer_norm
from refnn.ops.composites import relu as relu
from refnn.ops.composites import softmax as softmax
from refnn.ops.composites import softmax_cross_entropy as softmax_cross_entropy
from refnn.ops.convolution import conv as conv
from refnn.ops.convolution import conv_input_grad as conv_input_grad
from refnn.ops.convolution import conv_weight_grad as conv_weight_grad
from refnn.ops.elementwise import Elementwise
from refnn.ops.elementwise import abs as abs
from refnn.ops.elementwise import add as add
from refnn.ops.elementwise import arctan2 as arctan2
from refnn.ops.elementwise import bitcast as bitcast
from refnn.ops.elementwise import bitwise_and as bitwise_and
from refnn.ops.elementwise import bitwise_or as bitwise_or
from refnn.ops.elementwise import bitwise_xor as bitwise_xor
from refnn.ops.elementwise import cast as cast
from refnn.ops.elementwise import cos as cos
from refnn.ops.elementwise import divide as divide
from refnn.ops.elementwise import equal as equal
from refnn.ops.elementwise import erf as erf
from refnn.ops.elementwise import erfinv as erfinv
from refnn.ops.elementwise import exp as exp
from refnn.ops.elementwise import expm1 as expm1
from refnn.ops.elementwise import floor as floor
from refnn.ops.elementwise import floor_divide as floor_divide
from refnn.ops.elementwise import invert as invert
from refnn.ops.elementwise import left_shift as left_shift
from refnn.ops.elementwise import less as less
from refnn.ops.elementwise import less_equal as less_equal
from refnn.ops.elementwise import log as log
from refnn.ops.elementwise import log1p as log1p
from refnn.ops.elementwise import maximum as maximum
from refnn.ops.elementwise import minimum as minimum
from refnn.ops.elementwise import multiply as multiply
from refnn.ops.elementwise import negative as negative
from refnn.ops.elementwise import nextafter as nextafter
from refnn.ops.elementwise import not_equal as not_equal
from refnn.ops.elementwise import power as power
from refnn.ops.elementwise import remainder as remainder
from refnn.ops.elementwise import right_shift as right_shift
from refnn.ops.elementwise import round as round
from refnn.ops.elementwise import rsqrt as rsqrt
from refnn.ops.elementwise import sigmoid as sigmoid
from refnn.ops.elementwise import sign as sign
from refnn.ops.elementwise import sin as sin
from refnn.ops.elementwise import sqrt as sqrt
from refnn.ops.elementwise import subtract as subtract
from refnn.ops.elementwise import tanh as tanh
from refnn.ops.elementwise import where as where
from refnn.ops.indexing import gather as gather
from refnn.ops.indexing import scatter_add as scatter_add
from refnn.ops.indexing import scatter_max as scatter_max
from refnn.ops.indexing import scatter_min as scatter_min
from refnn.ops.indexing import scatter_set as scatter_set
from refnn.ops.linalg import matmul as matmul
from refnn.ops.linalg import orthonormalize as orthonormalize
from refnn.ops.pooling import max_pool as max_pool
from refnn.ops.pooling import max_pool_grad as max_pool_grad
from refnn.ops.pooling import sum_pool as sum_pool
from refnn.ops.pooling import sum_pool_grad as sum_pool_grad
from refnn.ops.primitive import BUILT_IN, Primitive
from refnn.ops.reductions import argmax as argmax
from refnn.ops.reductions import argmin as argmin
from refnn.ops.reductions import argsort as argsort
from refnn.ops.reductions import cumsum as cumsum
from refnn.ops.reductions import max as max
from refnn.ops.reductions import min as min
from refnn.ops.shapes import broadcast as broadcast
from refnn.ops.shapes import iota as iota
from refnn.ops.shapes import reshape as reshape
from refnn.ops.shapes import sum as sum
from refnn.ops.shapes import transpose as transpose
from refnn.ops.slicing import concatenate as concatenate
from refnn.ops.slicing import slice as slice
from refnn.ops.slicing import unslice as unslice
from refnn.ops.threefry import threefry as threefry

__all__ = ["Elementwise", "Primitive", "catalog"]


def catalog() -> dict[str, Operation]:
    """Map the name of each operation to the operation.

    A composite has a `definition`, a function of arrays that is its meaning; a primitive has None.

    >>> catalog()["tanh"], catalog()["softmax_grad"]
    (<primitive tanh>, <composite softmax_grad>)
    """
    found: list[Operation] = [x for x in globals().values() if isinstance(x, Primitive | Composite)]
    found += [op.gradient for op in found if isinstance(op, Trainable)]
    return {op.name: op for op in sorted(found, key=lambda op: op.name)}


BUILT_IN.update(catalog())
KERNELS.update(
    (name, op.reference)
    for name, op in catalog().items()
    if isinstance(op, Primitive) and op.reference
)
