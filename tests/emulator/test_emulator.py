"""The emulated device runs right kernels rightly, and catches each kind of wrong one."""

import numpy as np
import pytest

import emulator
from emulator import FORWARD, REVERSED, machine
from emulator.machine import KernelFault

emulator.install()

import cupy  # noqa: E402

from emulator import toolchain  # noqa: E402

ORDERS = [FORWARD, REVERSED, 7]

# Scales each block's 64 numbers so that they sum to `total`, twice over.
NORMALIZE = """
extern "C" __global__ void normalize(const float* x, float* y, int n, float total) {
  __shared__ float sums[2];
  int i = blockIdx.x * 64 + threadIdx.x;
  float mine = i < n ? x[i] : 0;
  for (int round = 0; round < 2; round++) {
    float sum = mine;
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();  // written
    mine *= total / (sums[0] + sums[1]);
    __syncthreads();  // read
  }
  if (i < n) y[i] = mine;
}
"""
X = np.arange(1, 101, dtype=np.float32)
SCALARS = np.int32(100), np.float32(3)
EXPECTED = np.concatenate([3 * part / part.sum() for part in (X[:64], X[64:])])


def normalize(source=NORMALIZE, order=FORWARD, scalars=SCALARS, block=64):
    with machine.set(order=order):
        x, y = cupy.asarray(X), cupy.empty(100, np.float32)
        cupy.RawKernel(source, "normalize")((2,), (block,), (x, y, *scalars))
    return y.get()


def seeded(right, wrong):
    assert NORMALIZE.count(right) == 1
    return NORMALIZE.replace(right, wrong)


@pytest.mark.parametrize("order", ORDERS)
def test_a_right_kernel_is_right_in_any_order(order):
    np.testing.assert_allclose(normalize(order=order), EXPECTED, rtol=1e-6)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("barrier", ["written", "read"])
def test_a_missing_barrier_gives_a_wrong_answer(barrier, order):
    source = seeded(f"__syncthreads();  // {barrier}", "")
    assert not np.allclose(normalize(source, order), EXPECTED, rtol=0.01)


@pytest.mark.parametrize(
    ("right", "wrong", "order", "message"),
    [
        ("if (i < n) y", "if (i <= n) y", FORWARD, "outside its arrays"),
        ("i < n ? x[i]", "i <= n ? x[i]", FORWARD, "outside its arrays"),
        ("x[i]", "x[i - 1]", REVERSED, "outside its arrays"),
        ("x[i]", "((const float4*)(x + i))->x", FORWARD, "misaligned"),
        ("float mine", "if (i >= n) return; float mine", FORWARD, "returned while others wait"),
        ("float sum = mine;", "float sum = mine; if (i == 3) __syncthreads();", 0, "never comes"),
    ],
)
def test_a_fault_is_reported(right, wrong, order, message):
    with pytest.raises(KernelFault, match=message):
        normalize(seeded(right, wrong), order)


@pytest.mark.parametrize(
    ("scalars", "message"),
    [
        ((np.int32(100), 3.0), "argument 3 of normalize is float, but got float64"),
        ((100, np.float32(3)), "argument 2 of normalize is int, but got int64"),
        ((np.int32(100), np.int32(3)), "is float, but got int32"),
        ((np.int32(100),), "takes 4 arguments, not 3"),
    ],
)
def test_a_wrong_scalar_is_refused(scalars, message):
    with pytest.raises(KernelFault, match=message):
        normalize(scalars=scalars)


def test_a_wrong_array_is_refused():
    kernel = cupy.RawKernel(NORMALIZE, "normalize")
    with cupy.cuda.Device(1):
        elsewhere = cupy.asarray(X)
    for x, message in [(cupy.empty(100, np.float16), "of float16"), (elsewhere, "device")]:
        with pytest.raises((KernelFault, ValueError), match=message):
            kernel((2,), (64,), (x, cupy.asarray(X), np.int32(100), np.float32(3)))


def test_a_block_past_the_limit_is_refused():
    with pytest.raises(KernelFault, match="limits"):
        normalize(block=1056)


def test_what_only_one_compiler_takes_fails():
    with pytest.raises(cupy.cuda.compiler.CompileException, match="uint32_t"):
        normalize(seeded("int i =", "uint32_t i ="))
    with pytest.raises(toolchain.EmulatorGap, match="__nanosleep"):
        normalize(seeded("int i =", "__nanosleep(1); int i ="))


def test_spilled_registers_fail():
    source = """extern "C" __global__ __launch_bounds__(1024, 2) void spill(volatile float* x) {
      float kept[64];
      #pragma unroll
      for (int i = 0; i < 64; i++) kept[i] = x[i];
      #pragma unroll
      for (int i = 0; i < 64; i++) x[i] = kept[63 - i];
    }"""
    with pytest.raises(RuntimeError, match="spills registers on sm_80"):
        cupy.RawKernel(source, "spill").compile()


def test_fresh_memory_is_nan_and_subnormals_are_flushed():
    assert np.isnan(cupy.empty(3, np.float32).get()).all()
    assert (cupy.asarray(np.float32([1e-30])) * np.float32(1e-10)).get() == 0


def test_cupy_runs_its_own_kernels_and_is_logged():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    with machine.logging() as log:
        on_device = cupy.asarray(x)
        found = (on_device @ on_device.T).sum(0).get()
    np.testing.assert_array_equal(found, (x @ x.T).sum(0))
    assert (log.of("upload"), log.of("download")) == ([24], [8])
    assert log.of("launch") == ["cublas", "cupy_sum"]


def test_memory_runs_out():
    with machine.set(capacity=1000), pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1001, np.uint8)
