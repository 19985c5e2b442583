"""The special functions of refnn/ops/special.py, which are expressions over special.cuh."""

import functools

from refnn.backends.cupy.codegen import Planner, Value, computed
from refnn.backends.cupy.plan import Plan

# All but hyp1f1, whose series cancels: SciPy chooses among a dozen methods for it.
_NAMES = """
    xlogy xlog1py gamma gammaln gammasgn digamma polygamma zeta poch betaln betainc gammainc
    gammaincc gammainc_slope gamma_quantile_slope erfc erfcx dawsn mills log_ndtr ndtri
    i0 i1 i0e i1e expi exp1 spence stdtr
"""


def _special(name: str, plan: Plan, *args: Value) -> Value:
    code = f"special::{name}({', '.join(['{}'] * len(args))})"
    return computed(name, args[0].dtype, *args, code=code)


PRIMITIVES: dict[str, Planner] = {
    f"special.{name}": functools.partial(_special, name) for name in _NAMES.split()
}
