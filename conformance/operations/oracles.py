"""Each operation again, without the reference: in Python's numbers and loops, or from SciPy.

The bounds take the reference's word for the truth, so something must be able to contradict it.
An oracle gets arrays of Python numbers. Its integers never wrap, and its floats are float64.
"""

import functools

import numpy as np

from refnn.conformance.operations.entries import ENTRIES
from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.samples import Sample
from refnn.core.array import from_host
from refnn.core.dtypes import DType, is_float
from refnn.ops import Elementwise


@np.errstate(all="ignore")
def consult(sample: Sample) -> list[Data]:
    """Return the oracle's results, wrapped or rounded to the dtypes of the operation's."""
    op, args, params = sample
    entry = ENTRIES[op.name]
    oracle = functools.partial(entry.oracle, **params)
    if entry.needs_format:
        oracle = functools.partial(oracle, source=args[0].dtype)
    if op.definition:
        results = oracle(*map(_widened, args))
    elif isinstance(op, Elementwise):
        results = [np.frompyfunc(oracle, len(args), 1)(*map(_python, args))]
    else:
        results = [oracle(*map(_python, args))]
    types = op.result_types([from_host(x, x.dtype) for x in args], params)
    pairs = zip(results, types, strict=True)
    return [_stored(np.asarray(result, object), type.dtype) for result, type in pairs]


def _widened(x: Data) -> Data:
    return x.astype(np.float64) if is_float(x.dtype) else x


def _python(x: Data) -> Data:
    return _widened(x).astype(object)


def _stored(x: Data, dtype: DType) -> Data:
    if dtype.kind in "iu":
        return np.array([n % 2**64 for n in x.flat], np.uint64).astype(dtype).reshape(x.shape)
    return x.astype(np.float64).astype(dtype)
