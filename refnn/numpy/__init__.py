"""NumPy's functions, for arrays that can be differentiated, traced and put on any backend.

The operations in `refnn.ops` are strict: one dtype, one layout. The functions here are lenient.
They convert their arguments, promote them to one dtype, and spell the rest in those operations,
so none needs a derivative rule or a kernel of its own.

>>> from refnn import numpy as jnp
>>> jnp.mean(jnp.arange(6).reshape(2, 3) * 0.5, axis=1)
Array([0.5, 2. ], dtype=float32)
"""

import sys as _sys
from typing import TYPE_CHECKING

from refnn.core.array import Array as ndarray
from refnn.lazy import export_files, on_demand
from refnn.numpy import methods, reductions
from refnn.numpy.arithmetic import *
from refnn.numpy.constants import *
from refnn.numpy.contractions import *
from refnn.numpy.conversion import *
from refnn.numpy.creation import *
from refnn.numpy.cumulative import *
from refnn.numpy.einsum import einsum
from refnn.numpy.indexing import *
from refnn.numpy.indexing import getitem as getitem
from refnn.numpy.logic import *
from refnn.numpy.matrices import *
from refnn.numpy.padding import *
from refnn.numpy.promotion import *
from refnn.numpy.reductions import *
from refnn.numpy.repetition import *
from refnn.numpy.scalars import *
from refnn.numpy.scalars import dtype as dtype  # the site's reference can't find it through `*`
from refnn.numpy.shapes import *
from refnn.numpy.sorting import *
from refnn.numpy.updates import At as At

amax = reductions.max
"""Another name for `max`."""
amin = reductions.min
"""Another name for `min`."""

# `x + y` means `add(x, y)`, and `x.sum()` means `sum(x)`.
methods.install(_sys.modules[__name__])

# Each file lists its own public names. Those imported above but not listed serve Array's operators.
__all__ = ["amax", "amin", "einsum", "linalg", "ndarray"]
export_files(globals())

if TYPE_CHECKING:
    from refnn.numpy import linalg
    from refnn.numpy.extras import *
    from refnn.numpy.extras.standard import __array_api_version__ as __array_api_version__
    from refnn.numpy.extras.standard import __array_namespace_info__ as __array_namespace_info__
else:
    on_demand(globals(), "extras", submodules=("linalg",))
