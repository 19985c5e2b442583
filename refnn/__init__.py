"""An executable specification of how neural-network frameworks behave.

This namespace has JAX's transformations and Haiku's modules: `import refnn as hk`.
"""

import os

# In a checkout, `backends/` and `conformance/` stand beside this package rather than in it.
if not os.path.isdir(os.path.join(__path__[0], "backends")):
    __path__.append(os.path.dirname(__path__[0]))

from refnn import (
    backends,
    config,
    data_structures,
    initializers,
    lax,
    nets,
    nn,
    numpy,
    ops,
    optim,
    random,
    testing,
    tree,
)
from refnn.core.array import Array, ShapeDtypeStruct, device_get
from refnn.core.autodiff import grad, jvp, value_and_grad, vjp
from refnn.core.custom import custom_vjp
from refnn.core.dtypes import enable_x64
from refnn.core.jit import jit
from refnn.core.placement import use_backend
from refnn.core.remat import remat
from refnn.core.trace import make_program
from refnn.layers.averages import ExponentialMovingAverage
from refnn.layers.basic import Linear, Sequential, dropout
from refnn.layers.batch_norm import BatchNorm
from refnn.modules.context import current_name, new_context, running_init
from refnn.modules.hooks import (
    DO_NOT_STORE,
    GetterContext,
    MethodContext,
    SetterContext,
    custom_creator,
    custom_getter,
    custom_setter,
    intercept_methods,
)
from refnn.modules.keys import (
    maybe_get_rng_sequence_state,
    maybe_next_rng_key,
    next_rng_key,
    next_rng_keys,
    replace_rng_sequence_state,
    reserve_rng_keys,
    with_rng,
)
from refnn.modules.methods import name_like, transparent
from refnn.modules.module import Module, name_scope, to_module
from refnn.modules.naming import force_name
from refnn.modules.parameters import (
    get_current_state,
    get_initial_state,
    get_parameter,
    get_params,
    get_state,
    set_state,
)
from refnn.modules.rehearsal import eval_shape, optimize_rng_use
from refnn.modules.sequence import PRNGSequence
from refnn.modules.store import MutableParams, MutableState, Params, State
from refnn.modules.transform import (
    Transformed,
    TransformedWithState,
    transform,
    transform_with_state,
    with_empty_state,
    without_apply_rng,
    without_state,
)
from refnn.layers.formats import get_channel_index
from refnn.version import __version__

# fmt: off
__all__ = [
    # Submodules
    "backends", "config", "data_structures", "initializers", "lax", "nets", "nn", "numpy", "ops",
    "optim", "random", "testing", "tree",
    # The engine
    "Array", "ShapeDtypeStruct", "device_get", "enable_x64", "use_backend", "__version__",
    "grad", "value_and_grad", "vjp", "jvp", "custom_vjp", "jit", "eval_shape", "remat",
    "make_program",
    # Contexts and transforms
    "new_context", "running_init", "transform", "transform_with_state", "without_apply_rng",
    "without_state", "with_empty_state", "Transformed", "TransformedWithState",
    # Parameters and state
    "get_parameter", "get_state", "set_state", "get_params", "get_initial_state",
    "get_current_state", "Params", "State", "MutableParams", "MutableState",
    # Hooks
    "custom_creator", "custom_getter", "custom_setter", "intercept_methods", "GetterContext",
    "SetterContext", "MethodContext", "DO_NOT_STORE",
    # Modules
    "Module", "current_name", "name_scope", "name_like", "force_name", "transparent", "to_module",
    # Random keys
    "PRNGSequence", "next_rng_key", "next_rng_keys", "maybe_next_rng_key", "reserve_rng_keys",
    "with_rng", "maybe_get_rng_sequence_state", "replace_rng_sequence_state", "optimize_rng_use",
    # Layers
    "Linear", "Sequential", "BatchNorm", "ExponentialMovingAverage", "dropout",
    "get_channel_index",
]
# fmt: on
