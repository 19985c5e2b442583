"""16-bit floats are for storage: a tuned kernel is written for wide ones, and wrapped here."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from refnn.backends.cpu.kernels.blocks import Results
from refnn.backends.dtypes import DType
from refnn.backends.interface import Buffer, Kernel

_dtype_of = operator.attrgetter("dtype")


@functools.cache
def is_plain(*dtypes: DType) -> bool:
    """Say whether the floats among these are all float32, or all float64."""
    floats = {dtype for dtype in dtypes if dtype.kind not in "biu"}
    return len(floats) <= 1 and all(dtype.itemsize > 2 for dtype in floats)


def rounded_like(*like: int | None) -> Callable[[Kernel], Kernel]:
    """Let a kernel written for one wide dtype take 16-bit floats, and mixtures.

    It computes in the first argument's dtype, widened. Result i is then rounded to the dtype of
    argument `like[i]`, or stays wide if that is None. For plain dtypes the compiler calls the
    undecorated kernel.
    """

    def decorate(function: Kernel) -> Kernel:
        @functools.wraps(function)
        def kernel(*args: Buffer, out: Buffer = None, **params: object) -> Buffer | Results:
            if is_plain(*map(_dtype_of, args)):
                return function(*args, out=out, **params)
            wide = np.float64 if args[0].itemsize == 8 else np.float32
            widened = [x if x.dtype.kind in "biu" else x.astype(wide, copy=False) for x in args]
            results = function(*widened, out=None, **params)
            if len(like) == 1:
                return _store(results, wide if like[0] is None else args[like[0]].dtype, out)
            dtypes = [wide if i is None else args[i].dtype for i in like]
            return tuple(map(_store, results, dtypes, out or [None] * len(like)))

        vars(kernel)["plain"] = function
        return kernel

    return decorate


def _store(result: Buffer, dtype: DType | type, out: Buffer) -> Buffer:
    if out is None:
        return result.astype(dtype, copy=False)
    np.copyto(out, result, casting="unsafe")
    return out
