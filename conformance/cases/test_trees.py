import collections
import copy
import dataclasses
import pickle

import pytest

from refnn.conformance.clauses import clause

Point = collections.namedtuple("Point", "x y")


@clause("TREE-1")
def test_containers_are_opened_and_the_rest_are_leaves(jax):
    class Row(list):
        pass

    row = Row([7, 8])
    nest = (1, [2, None], {"a": Point(3, 4)}, collections.defaultdict(int, b=5), "six", row)
    assert jax.tree.leaves(nest) == [1, 2, 3, 4, 5, "six", row]


@clause("TREE-2")
def test_dicts_are_sorted_and_ordered_dicts_are_not(jax):
    assert jax.tree.leaves({"b": 1, "a": [2, 3]}) == [2, 3, 1]
    assert jax.tree.leaves(collections.OrderedDict(b=1, a=2)) == [1, 2]


@clause("TREE-3")
def test_unflatten_restores_the_containers(jax):
    nest = [Point(1, (2,)), collections.defaultdict(list, a=3), collections.OrderedDict(z=None)]
    leaves, structure = jax.tree.flatten(nest)
    rebuilt = jax.tree.unflatten(structure, leaves)
    assert rebuilt == nest
    assert list(map(type, rebuilt)) == list(map(type, nest))
    assert rebuilt[1].default_factory is list


@clause("TREE-3")
@pytest.mark.parametrize("count", [1, 3])
def test_unflatten_counts_the_leaves(jax, count):
    with pytest.raises(ValueError):
        jax.tree.unflatten(jax.tree.structure([1, 2]), [0] * count)


@clause("TREE-3")
def test_structures_compare_by_value(jax):
    nests = [{"a": 1, "b": 2}, {"b": "x", "a": "y"}, {"a": 1, "c": 2}, (1, 2), [1, 2], Point(1, 2)]
    assert len(set(map(jax.tree.structure, nests))) == 5


@clause("TREE-3")
def test_a_structure_can_be_copied_and_pickled(jax):
    structure = jax.tree.structure({"a": [1, None], "b": Point(2, (3,))})
    assert copy.deepcopy(structure) == pickle.loads(pickle.dumps(structure)) == structure


@clause("TREE-4")
def test_map_hands_over_subtrees_of_later_trees(jax):
    pairs = jax.tree.map(lambda x, y: (x, y), {"a": 1, "b": 2}, {"b": None, "a": [3, 4]})
    assert pairs == {"a": (1, [3, 4]), "b": (2, None)}


@clause("TREE-4")
@pytest.mark.parametrize(
    "other",
    [{"b": [1]}, {"a": (1,)}, {"a": [1, 2]}, {"a": 1}],
    ids=["key", "type", "length", "depth"],
)
def test_map_refuses_another_structure(jax, other):
    with pytest.raises(ValueError):
        jax.tree.map(max, {"a": [1]}, other)


@clause("TREE-5")
def test_is_leaf_stops_the_descent(jax):
    def is_leaf(node):
        return node is None or isinstance(node, tuple)

    assert jax.tree.leaves([(1, 2), None, [3]], is_leaf) == [(1, 2), None, 3]


@clause("TREE-6")
def test_paths_name_each_step(jax):
    paths = jax.tree.map_with_path(lambda path, _: path, {"a": [None, Point(1, 2)]})
    first, second, third = paths["a"][1].y
    assert (first.key, second.idx, third.name) == ("a", 1, "y")


@clause("TREE-7")
def test_reduce_folds_from_the_left(jax):
    assert jax.tree.reduce(lambda a, b: f"({a}{b})", {"x": "a", "y": ["b", "c"]}) == "((ab)c)"
    assert jax.tree.reduce(lambda a, b: (a, b), [1], None) == (None, 1)


@clause("TREE-8")
def test_a_registered_class_is_a_container(jax):
    @dataclasses.dataclass
    class Tagged:
        value: int
        tag: str

    rules = (lambda t: ([t.value], t.tag), lambda tag, values: Tagged(*values, tag))
    jax.tree.register_node(Tagged, *rules)
    assert jax.tree.map(abs, Tagged(-1, "a")) == Tagged(1, "a")
    assert jax.tree.structure(Tagged(1, "a")) != jax.tree.structure(Tagged(1, "b"))
    with pytest.raises(ValueError):
        jax.tree.register_node(Tagged, *rules)


@clause("TREE-8")
def test_a_dataclass_keeps_its_static_fields_out_of_the_leaves(jax):
    @jax.tree.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: int
        name: str = dataclasses.field(metadata={"static": True})
        bias: int = 0

    assert jax.tree.leaves(Layer(1, "a", 2)) == [1, 2]
    assert jax.tree.map(lambda x: -x, Layer(1, "a", 2)) == Layer(-1, "a", -2)
