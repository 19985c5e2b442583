"""Plain arithmetic between layers: Keras 3's operations, and Keras 2's wrapped TensorFlow ones.

A file names the function, and only those of the table can be named. Each takes the arguments of
both libraries, once `_ARGUMENTS` has given those one spelling.
"""

import inspect
import itertools
import operator
from collections.abc import Sequence
from dataclasses import field

import numpy as np

from refnn import lax, nn
from refnn import numpy as jnp
from refnn.checkpoint.importers.keras_weights import Config
from refnn.checkpoint.models.functions import ACTIVATIONS, Axes, unit_length
from refnn.checkpoint.models.layer import Layer, Run
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype, is_float
from refnn.core.typing import Function, PyTree
from refnn.numpy.promotion import as_float

MAX_PIECES = 1_000


def _unary(f: Function) -> Function:
    return lambda x: f(x)


def _binary(f: Function) -> Function:
    """A constant takes the dtype of the floats that it meets. Sizes stay NumPy's, and so known."""

    def binary(x: PyTree, y: PyTree) -> PyTree:
        arrays = [a for a in (x, y) if isinstance(a, Array)]
        if not arrays:
            return f(_numbers(x), _numbers(y))
        dtype = arrays[0].dtype if is_float(arrays[0].dtype) else None
        return f(
            *(a if isinstance(a, Array | int | float) else jnp.asarray(a, dtype) for a in (x, y))
        )

    return binary


def _numbers(value: PyTree) -> PyTree:
    """Python's own operators would repeat a string, or raise an integer to any power."""
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"An operand is {array.dtype}, and not a number.")
    return array


def _reduction(f: Function) -> Function:
    def reduce(x: Array, axis: Axes = None, keepdims: bool = False, initial: None = None) -> PyTree:
        return f(
            x, axis, keepdims=bool(keepdims), **({} if initial is None else {"initial": initial})
        )

    return reduce


def _getitem(x: PyTree, key: PyTree) -> PyTree:
    def part(key: PyTree) -> PyTree:
        return (
            slice(key.get("start"), key.get("stop"), key.get("step"))
            if isinstance(key, dict)
            else key
        )

    # An .h5 file may make a list of a tuple. A list of numbers is no index in either library.
    return x[tuple(map(part, key)) if isinstance(key, list | tuple) else part(key)]


def _split(
    x: Array, indices_or_sections: PyTree = None, axis: int = 0, num_or_size_splits: PyTree = None
) -> list[Array]:
    sizes = num_or_size_splits
    if isinstance(sizes, list | tuple):
        rest = x.shape[axis] - sum(sizes) - 1
        sizes = list(itertools.accumulate(rest if n == -1 else n for n in sizes))[:-1]
    sizes = indices_or_sections if sizes is None else sizes
    if (sizes if isinstance(sizes, int) else len(sizes)) > MAX_PIECES:
        raise ValueError(f"An array can be split into at most {MAX_PIECES:,} pieces.")
    return list(jnp.split(x, sizes, axis))


def _unstack(x: Array, num: int | None = None, axis: int = 0) -> list[Array]:
    return [piece.squeeze(axis) for piece in _split(x, x.shape[axis], axis)]


def _pad(x: Array, pad_width: PyTree, mode: str = "constant", constant_values: PyTree = 0) -> Array:
    if mode.lower() != "constant" and np.any(x.shape < np.array(pad_width).T):
        raise ValueError(f"{x.shape} is too small to be mirrored by {pad_width}.")
    options = {"constant_values": constant_values or 0} if mode.lower() == "constant" else {}
    return jnp.pad(x, pad_width, mode.lower(), **options)


def _matmul(x: Array, y: Array, transpose_a: bool = False, transpose_b: bool = False) -> PyTree:
    x, y = jnp.asarray(x), jnp.asarray(y)
    return (x.mT if transpose_a else x) @ (y.mT if transpose_b else y)


def _einsum(*operands: Array, subscripts: str) -> Array:
    return jnp.einsum(subscripts, *operands)


def _transpose(x: Array, axes: Sequence[int] | None = None, conjugate: bool = False) -> Array:
    return jnp.transpose(x, axes)  # real numbers are their own conjugates


def _normalize(x: Array, axis: Axes = -1, order: int = 2, epsilon: float | None = None) -> Array:
    if order != 2:
        raise NotImplementedError(f"Normalize is implemented for order=2, not {order!r}.")
    return unit_length(x, axis, (epsilon or 1e-7) ** 2)


def _join(f: Function) -> Function:
    def join(x: Sequence[PyTree], axis: int = 0) -> PyTree:
        is_known = not any(isinstance(part, Array) for part in x)
        return getattr(np, f.__name__)(x, axis) if is_known else f(x, axis)

    return join


def _in_dtype(f: Function) -> Function:
    return lambda x, axis, keepdims: f(x, axis, keepdims=keepdims).astype(x.dtype)


def _mean_in_dtype(x: Array, axis: Axes, keepdims: bool) -> Array:
    """TensorFlow's mean of integers is an integer, rounded toward zero."""
    if is_float(x.dtype):
        return jnp.mean(x, axis, keepdims=keepdims)
    total = jnp.sum(x, axis, keepdims=keepdims)
    return lax.div(total, x.size // max(total.size, 1)).astype(x.dtype)


def _divide_widely(x: PyTree, y: PyTree) -> PyTree:
    """TensorFlow divides integers of 32 bits or more as float64."""
    if any(isinstance(a, Array) and a.dtype.kind in "iu" and a.itemsize >= 4 for a in (x, y)):
        return jnp.asarray(x, "float64") / jnp.asarray(y, "float64")
    return x / y


def _where_by_row(condition: Array, x: Array, y: Array) -> Array:
    """In TensorFlow 1 a vector of conditions chooses along the first axis, and not the last."""
    condition, x = jnp.asarray(condition), jnp.asarray(x)
    return jnp.where(condition[..., *[None] * (x.ndim - condition.ndim)], x, y)


def _table(wrap: Function, names: str, library: object = jnp) -> dict[str, Function]:
    return {name: wrap(getattr(library, name)) for name in names.split()}


_FUNCTIONS: dict[str, Function] = {
    **{name: _unary(f) for name, f in ACTIVATIONS.items()},
    **{name: ACTIVATIONS[name] for name in ("hard_shrink", "soft_shrink", "sparsemax")},
    **_table(_unary, "abs cos exp expm1 log log1p logical_not negative sign sin sqrt square"),
    **_table(lambda f: lambda x: f(as_float(x)), "ceil floor"),
    **_table(_unary, "erf rsqrt stop_gradient", lax),
    **_table(_binary, "add sub mul truediv floordiv mod pow eq ne lt le gt ge", operator),
    **_table(_binary, "maximum minimum logical_and logical_or"),
    **_table(_reduction, "all any max mean min prod std sum var"),
    **_table(_join, "concatenate stack"),
    "argmax": lambda x, axis=None, keepdims=False: jnp.argmax(x, axis, keepdims=keepdims),
    "broadcast_to": lambda x, shape: jnp.broadcast_to(x, tuple(map(int, shape))),
    "celu": lambda x, alpha=1.0: nn.celu(x, alpha),
    "cast": lambda x, dtype: jnp.asarray(x).astype(as_dtype(dtype)),
    "clip": lambda x, x_min, x_max: jnp.clip(jnp.clip(x, None, x_max), x_min),  # the least wins
    "convert_to_tensor": lambda x, dtype=None, sparse=None, ragged=None: jnp.asarray(x, dtype),
    "cumsum": lambda x, axis=None, dtype=None: jnp.cumsum(x, axis, dtype),
    "einsum": _einsum,
    "elu": lambda x, alpha=1.0: nn.elu(x, alpha),
    "expand_dims": lambda x, axis: jnp.expand_dims(x, axis),
    "flip": lambda x, axis=None: jnp.flip(x, axis),
    "gelu": lambda x, approximate=False: nn.gelu(x, approximate),
    "getitem": _getitem,
    "glu": lambda x, axis=-1: nn.glu(x, axis),
    "identity": lambda x: x,
    "l2_normalize": lambda x, axis=None, epsilon=1e-12: unit_length(x, axis, epsilon),
    "leaky_relu": lambda x, negative_slope=0.2, alpha=None: nn.leaky_relu(
        x, negative_slope if alpha is None else alpha
    ),
    "log_softmax": lambda x, axis=-1: nn.log_softmax(x, axis),
    "matmul": _matmul,
    "moveaxis": lambda x, source, destination: jnp.moveaxis(x, source, destination),
    "normalize": _normalize,
    "ones_like": lambda x, dtype=None: jnp.ones_like(x, dtype),
    "pad": _pad,
    "reciprocal": lambda x: 1 / x,
    "repeat": lambda x, repeats, axis=None: jnp.repeat(x, repeats, axis),
    "reshape": lambda x, shape: jnp.reshape(x, tuple(map(int, shape))),
    "shape": lambda x, out_type="int32": np.array(x.shape, as_dtype(out_type or "int32")),
    "softmax": lambda x, axis=-1: nn.softmax(x, axis),
    "split": _split,
    "squared_difference": _binary(lambda x, y: jnp.square(x - y)),
    "squareplus": lambda x, y=4: nn.squareplus(x, y),
    "squeeze": lambda x, axis=None: jnp.squeeze(x, axis),
    "swapaxes": lambda x, axis1, axis2: jnp.swapaxes(x, axis1, axis2),
    "take": lambda x, indices, axis=None: jnp.take(x, jnp.asarray(indices), axis),
    "tile": lambda x, repeats: jnp.tile(x, tuple(map(int, np.ravel(repeats)))),
    "transpose": _transpose,
    "unstack": _unstack,
    "where": lambda condition, x, y: jnp.where(condition, x, y),
    "zeros_like": lambda x, dtype=None: jnp.zeros_like(x, dtype),
}
# fmt: off
_SYNONYMS = dict(
    absolute="abs", subtract="sub", multiply="mul", divide="truediv", true_divide="truediv",
    floor_divide="floordiv", floormod="mod", power="pow", equal="eq", not_equal="ne", less="lt",
    less_equal="le", greater="gt", greater_equal="ge", amax="max", amin="min", variance="var",
    concat="concatenate", get_item="getitem", clip_by_value="clip", swish="silu",
    floor_div="floordiv",
)
_ARGUMENTS = dict(
    newshape="shape", perm="axes", paddings="pad_width", multiples="repeats", slice_spec="key",
    b="y", x2="y", clip_value_min="x_min", clip_value_max="x_max",
)
# fmt: on
# TensorFlow's have other defaults, other dtypes or other arguments.
_KERAS_3_ONLY = ["argmax", "cumsum", "einsum", "hard_sigmoid", "normalize", "take"]
# These have the same name in Keras 3, and at times another result.
_TENSORFLOW: dict[str, Function] = {
    "compat.v1.where": _where_by_row,
    "log_softmax": lambda x, axis=None: nn.log_softmax(x, -1 if axis is None else axis),
    "softmax": lambda x, axis=None: nn.softmax(x, -1 if axis is None else axis),
    **dict.fromkeys(["divide", "truediv"], _binary(_divide_widely)),
    "reduce_mean": _reduction(_mean_in_dtype),
    "reduce_prod": _reduction(_in_dtype(jnp.prod)),
    "reduce_sum": _reduction(_in_dtype(jnp.sum)),
}


def _function(name: str) -> Function | None:
    return _FUNCTIONS.get(_SYNONYMS.get(name, name))


class Call(Layer):
    """Calls a function of the table, with the options of its config and those of the node."""

    target: Function = field(init=False)
    preset: Config = field(default_factory=dict, init=False)

    CASTS_INPUTS = False

    def _keywords(self, kwargs: Config) -> Config:
        given = {**self.preset, **kwargs}
        return {_ARGUMENTS.get(key, key): x for key, x in given.items() if key != "name"}

    def arguments(self, args: Sequence[PyTree], kwargs: Config) -> dict[str, PyTree]:
        inspect.signature(self.target).bind(*args, **self._keywords(kwargs))
        return {"inputs": args[:1]}

    def call(self, run: Run, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.target(*args, **self._keywords(kwargs))


class Operation(Call):
    """Keras 3's has a class of its own, such as `ExpandDims`."""

    options: Config

    @staticmethod
    def named(kind: str) -> Function | None:
        return _function("".join(f"_{x.lower()}" if x.isupper() else x for x in kind)[1:])

    @classmethod
    def respelled(cls, options: Config) -> Config:
        """`Prod` takes no `dtype` but None, since Keras on TensorFlow ignores it."""
        return {"options": {k: x for k, x in options.items() if k != "dtype" or x is not None}}

    def __post_init__(self) -> None:
        self.target, self.preset = self.named(self.site.kind), self.options  # type: ignore[assignment]


class TensorFlowCall(Call, kinds="TFOpLambda|SlicingOpLambda"):
    """Keras 2's names its function, such as `math.reduce_mean`."""

    function: str

    def __post_init__(self) -> None:
        package, _, name = self.function.removeprefix("compat.v1.").rpartition(".")
        is_known = package in ("", "math", "nn", "linalg", "__operators__")
        own = _TENSORFLOW.get(self.function) or _TENSORFLOW.get(name)
        found = own or _function(name.removeprefix("reduce_"))
        if not (found and is_known) or name in _KERAS_3_ONLY:
            raise ValueError(f"the function tf.{self.function} isn't implemented")
        self.target = found
