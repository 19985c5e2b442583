"""Every operation that a backend can have a kernel for.

Only `catalog` is public. The operations are strict about dtypes and layouts, and are meant to be
called through `refnn.numpy` and the layers.
"""

from refnn.core.composite import Composite, Trainable
from refnn.core.operation import Operation, Primitive
from refnn.ops.composites import (
    adam_update as adam_update,
    batch_norm as batch_norm,
    gelu as gelu,
    relu as relu,
    softmax as softmax,
    softmax_cross_entropy as softmax_cross_entropy,
)
from refnn.ops.elementwise import (
    abs as abs,
    add as add,
    arctan2 as arctan2,
    bitcast as bitcast,
    bitwise_and as bitwise_and,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    cast as cast,
    cos as cos,
    divide as divide,
    equal as equal,
    erf as erf,
    erfinv as erfinv,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    invert as invert,
    left_shift as left_shift,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    nextafter as nextafter,
    not_equal as not_equal,
    power as power,
    remainder as remainder,
    right_shift as right_shift,
    round as round,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    sqrt as sqrt,
    subtract as subtract,
    tanh as tanh,
    where as where,
)
from refnn.ops.indexing import (
    gather as gather,
    scatter_add as scatter_add,
    scatter_max as scatter_max,
    scatter_min as scatter_min,
    scatter_set as scatter_set,
)
from refnn.ops.linalg import matmul as matmul, orthonormalize as orthonormalize
from refnn.ops.reductions import (
    argmax as argmax,
    argmin as argmin,
    argsort as argsort,
    cumsum as cumsum,
    max as max,
    min as min,
)
from refnn.ops.shapes import (
    broadcast as broadcast,
    concatenate as concatenate,
    iota as iota,
    reshape as reshape,
    slice as slice,
    sum as sum,
    transpose as transpose,
    unslice as unslice,
)
from refnn.ops.cipher import threefry as threefry

__all__ = ["catalog"]


def catalog() -> dict[str, Operation]:
    """Map the name of each operation to the operation.

    A composite has a `definition`, a function of arrays that is its meaning; a primitive has None.

    >>> catalog()["tanh"], catalog()["softmax_grad"]
    (<primitive tanh>, <composite softmax_grad>)
    """
    found: list[Operation] = [x for x in globals().values() if isinstance(x, Primitive | Composite)]
    found += [op.gradient for op in found if isinstance(op, Trainable)]
    return {op.name: op for op in sorted(found, key=lambda op: op.name)}
