"""The one table of dtypes. The engine, the backends, checkpoints and the suite all read it."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]


class Row(NamedTuple):
    kind: str  # as in NumPy: boolean, signed, unsigned or floating
    promotes_to: tuple[str, ...]  # "int" and "float" stand for Python's numbers
    safetensors: str
    cuda: str  # the type's name in the cupy backend's kernels


DTYPES = {
    "bool": Row("b", ("int",), "BOOL", "bool"),
    "uint8": Row("u", ("uint16", "int16"), "U8", "unsigned char"),
    "uint16": Row("u", ("uint32", "int32"), "U16", "unsigned short"),
    "uint32": Row("u", ("uint64", "int64"), "U32", "unsigned"),
    "uint64": Row("u", ("float",), "U64", "unsigned long long"),
    "int8": Row("i", ("int16",), "I8", "signed char"),
    "int16": Row("i", ("int32",), "I16", "short"),
    "int32": Row("i", ("int64",), "I32", "int"),
    "int64": Row("i", ("float",), "I64", "long long"),
    "float16": Row("f", ("float32",), "F16", "__half"),
    "bfloat16": Row("f", ("float32",), "BF16", "__nv_bfloat16"),
    "float32": Row("f", ("float64",), "F32", "float"),
    "float64": Row("f", (), "F64", "double"),
}


class ArrayType(NamedTuple):
    """All that is known of an array without its data."""

    shape: Shape
    dtype: DType
    weak: bool = False

    def with_shape(self, shape: Iterable[int]) -> "ArrayType":
        return ArrayType(tuple(shape), self.dtype, self.weak)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
