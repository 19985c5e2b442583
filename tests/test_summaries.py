"""The wording of the summaries' errors, which the spec leaves to each framework."""

import numpy as np
import pytest

import refnn


def test_passing_parameters_is_explained():
    with pytest.raises(TypeError, match="without params"):
        refnn.tabulate(refnn.transform(lambda x: x).apply)({}, None, np.ones(2))


@pytest.mark.parametrize("wrong", [dict(columns=["size"]), dict(filters=["params"])], ids=str)
def test_an_unknown_name_lists_the_right_ones(wrong):
    with pytest.raises(ValueError, match="any of"):
        refnn.tabulate(lambda x: x, **wrong)
