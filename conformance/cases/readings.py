"""What the cases for variables share."""

import numpy as np

from refnn.conformance.compare import assert_identical


def holds(x, expected, dtype=np.float32):
    """Check that a variable, or an array, reads as exactly these values in this dtype."""
    assert_identical(np.asarray(x.numpy()), np.asarray(expected, dtype))
