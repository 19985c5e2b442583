"""Variables: arrays that change in place, views that change how they read, and gradient tapes.

Start with `variable`, which gets its methods from `reads` and `writes`. Then `view`, and
the two views, `autocast` and `quantized`.
"""

from refnn.variables.autocast import (
    AutoCastVariable,
    create_autocast_variable,
    enable_auto_cast_variables,
)
from refnn.variables.creation import variable_creator_scope
from refnn.variables.operands import IndexedSlices
from refnn.variables.quantized import QuantizedVariable, quantized_scope, should_quantize
from refnn.variables.tape import GradientTape
from refnn.variables.trees import from_tree, to_tree
from refnn.variables.variable import Variable
from refnn.variables.writes import assign, assign_add, assign_sub, control_dependencies

__all__ = [
    "AutoCastVariable",
    "GradientTape",
    "IndexedSlices",
    "QuantizedVariable",
    "Variable",
    "assign",
    "assign_add",
    "assign_sub",
    "control_dependencies",
    "create_autocast_variable",
    "enable_auto_cast_variables",
    "from_tree",
    "quantized_scope",
    "should_quantize",
    "to_tree",
    "variable_creator_scope",
]
