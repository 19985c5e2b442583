"""Functions that stand one step above the primitives, and so promote no dtype to another.

The loops and branches are the very ones of the top level: `lax.scan is refnn.scan`. Only
`refnn.while_loop` adds something: it refuses to run during `init`.
"""

from typing import TYPE_CHECKING

from refnn.lax.collectives import *
from refnn.lax.convolution import ConvDimensionNumbers, conv_general_dilated
from refnn.lax.convolution_variants import *
from refnn.lax.cumulative import *
from refnn.lax.elementwise import erf, rsqrt, stop_gradient
from refnn.lax.gathering import *
from refnn.lax.precision import Precision
from refnn.lax.products import *
from refnn.lax.reductions import *
from refnn.lax.selection import *
from refnn.lax.shapes import *
from refnn.lax.slicing import *
from refnn.lazy import export_files, on_demand
from refnn.modules.control import cond, fori_loop, map, scan, switch, while_loop

__all__ = [
    "ConvDimensionNumbers", "Precision", "conv_general_dilated", "erf", "rsqrt", "stop_gradient",
    "cond", "fori_loop", "map", "scan", "switch", "while_loop", "linalg",
]  # fmt: skip
export_files(globals())

if TYPE_CHECKING:
    from refnn.lax import linalg
    from refnn.lax.arithmetic import *
else:
    on_demand(globals(), "arithmetic", submodules=("linalg",))
