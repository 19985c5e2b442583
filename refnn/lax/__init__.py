"""Functions that stand one step above the primitives, and so promote no dtype to another.

The loops and branches are the very ones of the top level: `lax.scan is refnn.scan`. Only
`refnn.while_loop` adds something: it refuses to run during `init`.
"""

from refnn.lax.convolution import conv_general_dilated
from refnn.lax.elementwise import erf, rsqrt, stop_gradient
from refnn.lax.precision import Precision
from refnn.lax.selection import broadcasted_iota, select, top_k
from refnn.lax.slicing import dynamic_slice, dynamic_slice_in_dim, dynamic_update_slice
from refnn.modules.control import cond, fori_loop, map, scan, switch, while_loop

__all__ = [
    "Precision",
    "broadcasted_iota",
    "cond",
    "conv_general_dilated",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_update_slice",
    "erf",
    "fori_loop",
    "map",
    "rsqrt",
    "scan",
    "select",
    "stop_gradient",
    "switch",
    "top_k",
    "while_loop",
]
