"""Cases for spec/structures.md."""

import copy
import pickle
from types import MappingProxyType

import numpy as np
import pytest

from refnn.conformance.clauses import clause

# Read-only, so that a function that changed its argument would fail.
PARAMS = MappingProxyType(
    {
        "a_2": MappingProxyType({"w": 1, "b": [2]}),
        "a_10": MappingProxyType({"w": 3}),
        "empty": MappingProxyType({}),
    }
)
WEIGHTS, BIASES = {"a_2": {"w": 1}, "a_10": {"w": 3}}, {"a_2": {"b": [2]}}


def is_weight(path, name, value):
    return name == "w"


def is_plain(structure):
    return all(type(level) is dict for level in [structure, *structure.values()])


@pytest.fixture
def ds(hk):
    return hk.data_structures


@clause("STRUCT-1")
def test_traverse(ds):
    assert list(ds.traverse(PARAMS)) == [("a_10", "w", 3), ("a_2", "b", [2]), ("a_2", "w", 1)]


@clause("STRUCT-2")
def test_map_and_filter(ds):
    mapped = ds.map(lambda path, name, value: f"{path}/{name}={value}", PARAMS)
    assert mapped == {"a_2": {"w": "a_2/w=1", "b": "a_2/b=[2]"}, "a_10": {"w": "a_10/w=3"}}
    kept = ds.filter(lambda path, name, value: name.count("b"), PARAMS)
    assert kept == BIASES
    assert is_plain(mapped) and is_plain(kept)


@clause("STRUCT-3")
def test_partition(ds):
    assert ds.partition(is_weight, PARAMS) == (WEIGHTS, BIASES)
    assert ds.partition_n(lambda *entry: 2 * is_weight(*entry), PARAMS, 3) == (BIASES, {}, WEIGHTS)
    for index in [-1, 2]:
        with pytest.raises(AssertionError):
            ds.partition_n(lambda *entry, index=index: index, PARAMS, 2)


@clause("STRUCT-4")
def test_merge(ds):
    whole = {"a_2": {"w": 1, "b": [2]}, "a_10": {"w": 3}}
    assert ds.merge(WEIGHTS, BIASES) == ds.merge(PARAMS) == whole
    merged = ds.merge(PARAMS, {"a_10": {"w": 4}}, {"a_10": {"w": 5}})
    assert merged == {**whole, "a_10": {"w": 5}}
    assert is_plain(merged)
    assert ds.merge() == {}


@clause("STRUCT-5")
def test_checking_duplicates(ds, jnp):
    def merged(old, new, **options):
        return ds.merge({"m": {"w": old}}, {"m": {"w": new}}, **options)["m"]["w"]

    for different in [jnp.ones(3), jnp.ones(2, jnp.bfloat16), "text"]:
        assert merged(jnp.ones(2), different) is different
        with pytest.raises(ValueError, match="Duplicate array found with different shape/dtype"):
            merged(jnp.ones(2), different, check_duplicates=True)
    for old, alike in [(jnp.ones(2), np.zeros(2, np.float32)), (1, "text")]:
        assert merged(old, alike, check_duplicates=True) is alike


@clause("STRUCT-6")
def test_is_subset(ds):
    assert ds.is_subset(subset={"a_2": {"w": "other"}, "unknown": {}}, superset=PARAMS)
    assert not ds.is_subset(subset=PARAMS, superset=WEIGHTS)
    assert not ds.is_subset(subset={"unknown": {"w": 1}}, superset=PARAMS)


@clause("STRUCT-7")
@pytest.mark.parametrize("name", ["to_haiku_dict", "to_mutable_dict"])
def test_mutable_copies(ds, name):
    plain = {"m": {"w": [1], "deep": {"x": 2}}}
    for original in [plain, ds.to_immutable_dict(plain)]:
        copied = getattr(ds, name)(original)
        assert copied == plain
        assert is_plain(copied) and type(copied["m"]["deep"]) is dict
        copied["m"] = None
        assert original["m"]["w"] == [1]


@clause("STRUCT-8")
def test_immutable_copies(ds, jax):
    plain = {"z": {"w": 1, "b": 2}, "a": {"w": 3}}
    frozen = ds.to_immutable_dict(plain)
    for level in [frozen, frozen["z"]]:
        with pytest.raises(TypeError):
            level["w"] = 0
    assert frozen == plain and plain == frozen and frozen != {"a": {"w": 3}}
    assert hash(frozen) == hash(ds.to_immutable_dict(plain))
    assert jax.tree.leaves(frozen) == [3, 2, 1]
    negated = jax.tree.map(lambda x: -x, frozen)
    assert (negated, type(negated)) == ({"z": {"w": -1, "b": -2}, "a": {"w": -3}}, type(frozen))


@clause("STRUCT-8")
def test_copies_of_immutable_dicts(hk, ds):
    frozen = ds.to_immutable_dict({"m": {"w": 1}})
    for clone in [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]:
        assert clone(frozen) == frozen
        assert is_plain(clone(frozen))
        with hk.config.context(restore_flatmap=True):
            assert type(clone(frozen)) is type(frozen)


@clause("STRUCT-8")
def test_immutable_params(hk, ds, jax, jnp):
    model = hk.transform(lambda x: x * hk.get_parameter("w", [], init=jnp.ones))
    params = ds.to_immutable_dict(model.init(None, 3.0))
    assert jax.jit(jax.grad(model.apply))(params, None, 3.0) == {"~": {"w": 3}}


@clause("STRUCT-9")
def test_sizes(ds, jax, jnp):
    tree = [jnp.ones((2, 3)), {"b": np.ones(5, np.int8)}, jax.ShapeDtypeStruct((4,), jnp.bfloat16)]
    assert (ds.tree_size(tree), ds.tree_bytes(tree)) == (6 + 5 + 4, 24 + 5 + 8)
    assert ds.tree_size({}) == ds.tree_bytes({}) == 0
