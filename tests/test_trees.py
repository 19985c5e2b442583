"""The generated code for a structure agrees with the general walks."""

import dataclasses
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refnn
from refnn import tree
from refnn.compiler.trees import Unrolled

Pair, Twin = namedtuple("Pair", "a b"), namedtuple("Twin", "a b")


@tree.register_dataclass
@dataclasses.dataclass
class Box:
    content: object
    label: str = dataclasses.field(metadata={"static": True})


keys = st.sampled_from(["a", "b", "'); raise SystemExit #\n"])
trees = st.recursive(
    st.none() | st.just(0),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(keys, inner, max_size=2),
        st.dictionaries(keys, inner, max_size=2).map(OrderedDict),
        st.dictionaries(keys, inner, max_size=2).map(lambda d: defaultdict(list, d)),
        st.builds(Pair, inner, inner) | st.builds(Twin, inner, inner),
        st.builds(Box, inner, keys),
    ),
    max_leaves=4,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(trees, trees)
def test_unrolled_code_splits_and_joins_as_the_walks_do(model, other):
    structure = tree.structure(model)
    unrolled, leaves = Unrolled(structure), list(range(structure.num_leaves))
    assert tree.flatten(unrolled.join(leaves)) == (leaves, structure)
    assert unrolled.split(structure.unflatten(leaves)) == leaves
    try:
        expected = structure.flatten_up_to(other)
    except ValueError:
        expected = None
    assert unrolled.split(other) == expected


@pytest.mark.parametrize(
    "other",
    [
        {"a": [np.ones(2)]},
        {"b": np.ones(2)},
        {"a": np.ones(3)},
        {"a": np.ones(2, np.int32)},
        {"a": None},
        {"a": 1.0},
        {"a": np.ones(2), "b": None},
        OrderedDict(a=np.ones(2)),
    ],
)
def test_a_jitted_function_notices_any_change_in_its_arguments(other):
    traces = []
    f = refnn.jit(lambda x: traces.append(1) or x)
    for _ in range(3):
        f({"a": np.ones(2)})
    assert len(traces) == 1
    assert tree.structure(f(other)) == tree.structure(other)
    assert len(traces) == 2
