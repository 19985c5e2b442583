"""Layers that pass values on a stack, and the combinators that join them: Trax's `tl`.

The idea is in `machine`, which can be read alone. `base`, `bindings` and `combinators` put Trax's
protocol on top of it, and `models` has whole networks. `protocol` is what a layer of one's own
writes:

>>> from refnn import numpy as jnp
>>> class Scale(Layer):
...     def init_weights_and_state(self, input_signature):
...         self.weights = 2 * jnp.ones(input_signature.shape[-1:])
...     def forward(self, x):
...         return self.weights * x
>>> layer = Serial(Select([1, 0]), Scale(), Fn("Minus", lambda a, b: a - b))
>>> inputs = jnp.array([1.0, 3.0]), jnp.array([5.0, 5.0])
>>> signature(inputs[0])
ShapeDtype{shape:(2,), dtype:float32}
>>> layer.init(signature(inputs))
(((), Array([2., 2.], dtype=float32), ()), ((), (), ()))
>>> layer(inputs)
Array([9., 7.], dtype=float32)
"""

from refnn.stack import activations, attention, basic, convolution, initializers, metrics, routing
from refnn.stack import models as models
from refnn.stack.acceleration import Accelerate
from refnn.stack.activations import *
from refnn.stack.assertions import AssertFunction, AssertShape, PrintShape, assert_shape, to_list
from refnn.stack.attention import *
from refnn.stack.base import Layer
from refnn.stack.basic import *
from refnn.stack.branching import (
    Bidirectional,
    Branch,
    Parallel,
    Residual,
    SerialWithSideOutputs,
)
from refnn.stack.bridges import from_module, to_module
from refnn.stack.combinators import Fn, Select, Serial
from refnn.stack.control import BatchLeadingAxes, Cache, Chunk, Cond, Scan
from refnn.stack.convolution import *
from refnn.stack.errors import LayerError
from refnn.stack.files import flatten_weights_and_state, unflatten_weights_and_state
from refnn.stack.gated import SRU, ConvGRUCell, GeneralGRUCell
from refnn.stack.initializers import *
from refnn.stack.markers import (
    EMPTY_STATE,
    EMPTY_WEIGHTS,
    GET_STATE_FROM_CACHE,
    GET_WEIGHTS_FROM_CACHE,
)
from refnn.stack.metrics import *
from refnn.stack.normalization import BatchNorm, FilterResponseNorm, LayerNorm
from refnn.stack.pure import PureLayer
from refnn.stack.recurrent import GRU, LSTM, GRUCell, LSTMCell, MakeZeroState
from refnn.stack.reversible import (
    ReversibleHalfResidual,
    ReversibleLayer,
    ReversibleSelect,
    ReversibleSerial,
    ReversibleSwap,
)
from refnn.stack.routing import *
from refnn.stack.self_attention import SelfAttention
from refnn.stack.sequences import (
    AxialPositionalEncoding,
    EncoderDecoderMask,
    PaddingMask,
    PositionalEncoding,
    ShiftRight,
)
from refnn.stack.shapes import ShapeDtype, signature

__all__ = [
    "Layer", "PureLayer", "Fn", "LayerError", "EMPTY_WEIGHTS", "EMPTY_STATE",
    "GET_WEIGHTS_FROM_CACHE", "GET_STATE_FROM_CACHE", "ShapeDtype", "signature", "to_list",
    "flatten_weights_and_state", "unflatten_weights_and_state", "from_module", "to_module",
    "Serial", "Parallel", "Branch", "Residual", "Select", "Scan", "Cond", "Chunk", "Cache",
    "SerialWithSideOutputs", "BatchLeadingAxes", "Bidirectional", "ReversibleLayer",
    "ReversibleSerial", "ReversibleHalfResidual", "ReversibleSwap", "ReversibleSelect",
    "PrintShape", "AssertShape", "AssertFunction", "assert_shape", "BatchNorm", "LayerNorm",
    "LSTMCell", "LSTM", "GRUCell", "GRU", "ShiftRight", "PaddingMask", "EncoderDecoderMask",
    "PositionalEncoding", "Accelerate", "FilterResponseNorm", "MakeZeroState", "SRU",
    "GeneralGRUCell", "ConvGRUCell", "SelfAttention", "AxialPositionalEncoding",
]  # fmt: skip
__all__ += activations.__all__
__all__ += attention.__all__
__all__ += basic.__all__
__all__ += convolution.__all__
__all__ += initializers.__all__
__all__ += metrics.__all__
__all__ += routing.__all__
