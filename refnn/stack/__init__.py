"""Layers that pass values on a stack, and the combinators that join them: Trax's `tl`.

Start with `base`. Then `bindings` says where weights are kept, `calls` how a layer is run, and
`combinators` how layers are joined.
"""

from refnn.stack.base import Fn, Layer, PureLayer
from refnn.stack.bindings import (
    EMPTY_STATE,
    EMPTY_WEIGHTS,
    GET_STATE_FROM_CACHE,
    GET_WEIGHTS_FROM_CACHE,
)
from refnn.stack.combinators import (
    Bidirectional,
    Branch,
    Parallel,
    Residual,
    Serial,
    SerialWithSideOutputs,
)
from refnn.stack.control import BatchLeadingAxes, Cache, Chunk, Cond, Scan
from refnn.stack.errors import LayerError
from refnn.stack.files import flatten_weights_and_state, unflatten_weights_and_state
from refnn.stack.routing import (
    Add,
    Concatenate,
    Drop,
    Dup,
    FlattenList,
    Gate,
    Multiply,
    Select,
    Split,
    SubtractTop,
    Swap,
)
from refnn.stack.shapes import ShapeDtype, signature, to_list

# fmt: off
__all__ = [
    "Layer", "PureLayer", "Fn", "LayerError", "EMPTY_WEIGHTS", "EMPTY_STATE",
    "GET_WEIGHTS_FROM_CACHE", "GET_STATE_FROM_CACHE", "ShapeDtype", "signature", "to_list",
    "flatten_weights_and_state", "unflatten_weights_and_state", "Serial", "Parallel", "Branch",
    "Residual", "Select", "Drop", "Dup", "Swap", "Concatenate", "Split", "Scan", "Cond", "Chunk",
    "Cache", "SerialWithSideOutputs", "FlattenList", "Add", "SubtractTop", "Multiply", "Gate",
    "BatchLeadingAxes", "Bidirectional",
]
# fmt: on
