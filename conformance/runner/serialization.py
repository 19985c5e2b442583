"""A call of an operation as JSON and safetensors, which any language can read.

`refnn export` writes whole cases so, and `refnn diff` the one call that it finds.
"""

import json
import os
from collections.abc import Mapping

import numpy as np
import safetensors

from refnn.checkpoint.atomic import replacing
from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.samples import Sample
from refnn.conformance.runner.errors import UsageError
from refnn.conformance.vectors import tensor_file
from refnn.core.dtypes import ArrayType, as_dtype
from refnn.ops import catalog

FORMAT_VERSION = 1
MAX_SPAN = 2**31  # bytes. An argument that lay over more memory than this is rerun contiguous.


def encoded(value: object) -> object:
    """Return static parameters as JSON's types.

    >>> encoded({"dtype": np.dtype("int8"), "ranges": (range(4, -1, -2),)})
    {'dtype': 'int8', 'ranges': [{'start': 4, 'stop': -1, 'step': -2}]}
    """
    if isinstance(value, Mapping):
        return {name: encoded(x) for name, x in value.items()}
    if isinstance(value, range):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, tuple):
        return [*map(encoded, value)]
    if isinstance(value, np.dtype):
        return value.name
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: object) -> object:
    if isinstance(value, dict):
        return range(value["start"], value["stop"], value["step"])
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    return as_dtype(value) if isinstance(value, str) else value


def save_call(sample: Sample, path: str | os.PathLike[str]) -> None:
    """Write a call's arguments, with their strides, since a fault often lies in those."""
    call = {
        "format_version": FORMAT_VERSION,
        "op": sample.op.name,
        "params": encoded(sample.params),
        "strides": [x.strides for x in sample.args],
    }
    tensors = {f"x{i}": x for i, x in enumerate(sample.args)}
    with replacing(os.fspath(path)) as temporary, open(temporary, "wb") as file:
        file.write(tensor_file(tensors, call=json.dumps(call)))


def load_call(path: str | os.PathLike[str]) -> Sample:
    """Read what `save_call` wrote, or raise a UsageError."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            call = json.loads((file.metadata() or {})["call"])
            if call["format_version"] != FORMAT_VERSION:
                raise ValueError(f"it has format {call['format_version']}, not {FORMAT_VERSION}")
            args = [laid_out(file.get_tensor(f"x{i}"), s) for i, s in enumerate(call["strides"])]
        op, params = catalog()[call["op"]], {k: _decoded(v) for k, v in call["params"].items()}
        op.infer(*[ArrayType(x.shape, x.dtype) for x in args], **params)
    except (OSError, safetensors.SafetensorError, ValueError, RecursionError) as error:
        problem = str(error)
    except (LookupError, TypeError, AttributeError):
        problem = "it holds no call of an operation"
    else:
        return Sample(op, args, params)
    raise UsageError(f"Can't read {path}: {problem}. Name a file that `refnn diff` has saved.")


def laid_out(x: Data, strides: tuple[int, ...]) -> Data:
    """Return a copy of `x` that has these strides."""
    reaches = [stride * (size - 1) for stride, size in zip(strides, x.shape, strict=True)]
    span = sum(map(abs, reaches)) + x.itemsize
    if not x.size or span > MAX_SPAN:
        return x.copy()
    start = -sum(reach for reach in reaches if reach < 0)
    copy: Data = np.ndarray(x.shape, x.dtype, np.zeros(span, np.uint8), start, strides)
    copy[...] = x
    return copy
