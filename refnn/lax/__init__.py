"""Functions that stand one step above the primitives, and so promote no dtype to another."""

from refnn.lax.elementwise import erf, rsqrt, stop_gradient
from refnn.lax.precision import Precision

__all__ = ["Precision", "erf", "rsqrt", "stop_gradient"]
