"""Linear algebra on stacks of matrices: the last two axes are a matrix, and the others broadcast.

Integers become floats, and 16-bit floats are computed in float32 and rounded once.
"""

from refnn.lazy import export_files
from refnn.numpy import matmul, matrix_transpose, tensordot, vecdot
from refnn.numpy.linalg.equations import *
from refnn.numpy.linalg.factorizations import *
from refnn.numpy.linalg.norms import *
from refnn.numpy.linalg.products import *

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot"]
export_files(globals())
