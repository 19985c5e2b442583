"""NVIDIA's libraries come as device code, so NumPy stands in. This is the whole list:

    cuBLAS     gemmEx and gemmStridedBatchedEx, with the checks and types of its manual
    cuSOLVER   cupy.linalg.qr

Anything else of theirs fails.
"""

import ctypes
import sys
import types

import cupy
import ml_dtypes
import numpy as np
from cupy_backends.cuda import libs

from emulator import memory
from emulator.machine import KernelFault, machine

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}  # by cudaDataType
_CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_GEMM_DEFAULT": -1,
    "CUBLAS_GEMM_DEFAULT_TENSOR_OP": 99,
}
# The (compute type, type of A and B, type of C) that cuBLAS offers for real numbers, less TF32.
_OFFERED = {(68, 0, 0), (68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (70, 1, 1)}


def _matrices(address, code, shape, leading, stride, transposed=False):
    """View device memory as a stack of column-major matrices, to be read as `shape`."""
    count, *sizes = shape
    rows, columns = sizes[::-1] if transposed else sizes
    dtype = np.dtype(_DTYPES[code])
    if leading < max(1, rows) or stride < 0 or address % dtype.itemsize:
        raise KernelFault(f"cuBLAS refuses {rows} rows with a leading dimension of {leading}")
    steps = [n * dtype.itemsize for n in (stride, 1, leading)]
    size = sum((n - 1) * step for n, step in zip((count, rows, columns), steps)) + dtype.itemsize
    memory.check_inside(address, size)
    data = (ctypes.c_char * size).from_address(address)
    stack = np.ndarray((count, rows, columns), dtype, data, strides=steps)
    return stack.swapaxes(1, 2) if transposed else stack


def _gemm_batched(handle, op_a, op_b, m, n, k, alpha, *others):
    a, a_type, lda, a_step, b, b_type, ldb, b_step, beta, *others = others
    c, c_type, ldc, c_step, count, compute, _ = others
    if handle != _create():
        raise KernelFault("this cuBLAS handle belongs to another device")
    if a_type != b_type or (compute, a_type, c_type) not in _OFFERED:
        raise KernelFault(f"cuBLAS has no product of the types {a_type, b_type, c_type, compute}")
    if not all(0 < size < 2**31 for size in (m, n, k, count, lda, ldb, ldc)):
        raise KernelFault(f"a size for cuBLAS is empty or too large: {m, n, k, count}")
    machine.note("launch", "cublas")
    wide = ctypes.c_double if compute == 70 else ctypes.c_float
    alpha, beta = wide.from_address(alpha).value, wide.from_address(beta).value
    a = _matrices(a, a_type, (count, m, k), lda, a_step, op_a).astype(wide)
    b = _matrices(b, b_type, (count, k, n), ldb, b_step, op_b).astype(wide)
    c = _matrices(c, c_type, (count, m, n), ldc, c_step)
    with np.errstate(all="ignore"):
        c[...] = alpha * (a @ b) + beta * c.astype(wide) if beta else alpha * (a @ b)


def _gemm(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, *others):
    c, c_type, ldc, compute, algorithm = others
    factors = a, a_type, lda, 0, b, b_type, ldb, 0
    result = c, c_type, ldc, 0, 1
    _gemm_batched(handle, op_a, op_b, m, n, k, alpha, *factors, beta, *result, compute, algorithm)


def _create():
    return 1 + machine.current.device


def _qr(x):
    machine.note("launch", "cusolver")
    with machine.set(logs=()):  # the real one doesn't go through the host
        return tuple(map(cupy.asarray, np.linalg.qr(x.get())))


def install():
    cublas = types.ModuleType(f"{libs.__name__}.cublas")
    vars(cublas).update(_CONSTANTS, gemmEx=_gemm, gemmStridedBatchedEx=_gemm_batched)
    vars(cublas).update(create=_create, destroy=lambda handle: None, setMathMode=lambda *_: None)
    sys.modules[cublas.__name__] = libs.cublas = cublas
    cupy.linalg.qr = _qr
