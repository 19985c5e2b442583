"""Abstract evaluation of a model: its arrays are traced, whatever else its arguments hold."""

import numpy as np

from refnn import tree
from refnn.core.array import Array
from refnn.core.dtypes import narrow
from refnn.core.typing import Function, PyTree
from refnn.stack.base import Layer
from refnn.stack.shapes import ShapeDtype, signature
from refnn.transforms.abstract import ShapeDtypeStruct
from refnn.transforms.programs import trace_abstract
from refnn.transforms.trace import Closure

_ARRAYS = (Array, np.ndarray, ShapeDtypeStruct, ShapeDtype)


def trace_arrays(function: Function, values: PyTree) -> tuple[Closure, list[tree.Path]]:
    """Trace `function(values)`, and give the path of each input. Other leaves stay as they are."""
    leaves, structure = tree.flatten(values)
    places = [i for i, x in enumerate(leaves) if isinstance(x, _ARRAYS)]

    def of_arrays(*arrays: Array) -> PyTree:
        given = dict(zip(places, arrays))
        return function(structure.unflatten(given.get(i, x) for i, x in enumerate(leaves)))

    closure = trace_abstract(of_arrays, [spec(leaves[i]) for i in places], {})
    paths = structure.paths()
    return closure, [paths[i] for i in places]


def spec(leaf: object) -> object:
    if isinstance(leaf, np.ndarray):
        return ShapeDtypeStruct(leaf.shape, narrow(leaf.dtype))
    return ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, _ARRAYS) else leaf


def as_function(layer: Layer, inputs: PyTree) -> tuple[Function, dict[str, PyTree]]:
    """Return a layer's pure function and its arguments. It need not have been initialized."""
    held = layer.weights, layer.state
    weights, state = (
        held if tree.leaves(held) else layer.weights_and_state_signature(signature(inputs))
    )

    def function(inputs: PyTree, weights: PyTree, state: PyTree) -> PyTree:
        return layer.pure_fn(inputs, weights, state, None)[0]

    return function, dict(inputs=inputs, weights=weights, state=state)
