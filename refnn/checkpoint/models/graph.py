"""A model is a layer that calls others: in a chain, or as the nodes of a graph.

A node is one call of a layer. Its arguments refer to the outputs of other nodes, by the layer's
name, the number of the call and the number of the output.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from refnn import numpy as jnp
from refnn import tree
from refnn.checkpoint.importers.keras_weights import Config
from refnn.checkpoint.importers.sources import corrupt, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.checkpoint.models.layer import Layer, Run, Tensor, tensors_in, values_of
from refnn.core.dtypes import Shape, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import PyTree

Key = tuple[str, int]  # a layer's name, and which of its calls this is


@dataclass(frozen=True)
class Ref:
    name: str
    call: int
    output: int | None = None  # or all of them, as the layer returned them

    @property
    def key(self) -> Key:
        return self.name, self.call


class Node(NamedTuple):
    layer: Layer
    args: Sequence[PyTree]
    kwargs: Config

    @property
    def needs(self) -> list[Key]:
        return [x.key for x in tree.leaves((self.args, self.kwargs)) if isinstance(x, Ref)]


class Input(Layer, kinds="InputLayer"):
    batch_shape: Sequence[int | None] | None = None
    sparse: bool | None = False  # its dense form means the same
    ragged: Literal[False, None] = False
    optional: Literal[False] = False

    RENAMED: ClassVar = {"batch_input_shape": "batch_shape"}

    def conform(self, given: Tensor) -> Tensor:
        """Give an input its dtype, and as Keras does add or drop a last axis of size 1."""
        x, dtype = jnp.asarray(given.value), self.site.dtype
        if dtype.name == "float32" and is_float(x.dtype):
            dtype = x.dtype  # each layer casts for itself
        wanted = self.batch_shape or [None] * x.ndim
        if x.ndim == len(wanted) + 1 and x.shape[-1] == 1:
            x = x[..., 0]
        elif x.ndim == len(wanted) - 1 and wanted[-1] == 1:
            x = x[..., None]
        if x.ndim != len(wanted):
            raise ShapeError(self.expectation(x.shape))
        x = x if x.dtype == dtype else x.astype(dtype)
        return given if x is given.value else Tensor(x, given.mask)

    def misfits(self, shape: Shape) -> bool:
        """Say whether a size after the batch's is another than the file states."""
        sizes = zip((self.batch_shape or ())[1:], shape[1:])
        return any(wanted not in (None, size) for wanted, size in sizes)

    def expectation(self, shape: Shape) -> str:
        wanted = tuple(self.batch_shape or ())
        repair = " For a single example, write `x[None]`." if len(shape) < len(wanted) else ""
        return (
            f"The input {self.site.name!r} has the shape {wanted}, with a batch axis first, but "
            f"got {shape}.{repair}"
        )


class Model(Layer):
    """`inputs` are in the order of Keras's `model.inputs`, and `nodes` in the order to run them."""

    layers: Sequence[Layer]
    inputs: Mapping[Key, Input]
    labels: Sequence[str]  # the inputs' keys, if they come in a dict
    nodes: Mapping[Key, Node]
    outputs: PyTree

    CASTS_INPUTS = False

    def parts(self) -> Sequence[Layer]:
        return self.layers

    @functools.cached_property
    def cost(self) -> int:
        return 1 + sum(node.layer.cost + len(node.needs[1:]) for node in self.nodes.values())

    @functools.cached_property
    def _spent(self) -> dict[Key, list[Key]]:
        """For each node, the results that nothing needs after it, and that can be freed."""
        last_uses = {need: key for key, node in self.nodes.items() for need in node.needs}
        kept = {ref.key for ref in tree.leaves(self.outputs)}
        spent: dict[Key, list[Key]] = {key: [] for key in self.nodes}
        for need in last_uses.keys() - kept:
            spent[last_uses[need]].append(need)
        return spent

    def in_order(self, inputs: PyTree) -> list[PyTree]:
        """Return one value for each input, from a value, a list or a dict."""
        if isinstance(inputs, Mapping) and set(inputs) == set(self.labels):
            return [inputs[label] for label in self.labels]
        values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        if isinstance(inputs, Mapping) or len(values) != len(self.inputs):
            got = f"the keys {list(inputs)}" if isinstance(inputs, Mapping) else len(values)
            raise TypeError(
                f"The model takes the inputs {list(self.labels)}, but got {got}. Pass an array for "
                "each, in this order or in one dict, and `is_training` by keyword."
            )
        return values

    def call(self, run: Run, inputs: PyTree) -> PyTree:
        results: dict[Key, PyTree] = {}
        given = zip(self.in_order(inputs), self.in_order(run.tensors["inputs"]), strict=True)
        for i, ((key, source), (x, tensor)) in enumerate(zip(self.inputs.items(), given)):
            if run.is_mask_stated or x is not tensor.value:  # as when a policy has cast it
                tensor = Tensor(x, run.masks[i] if run.is_mask_stated else tensor.mask)
            results[key] = source.conform(tensor)

        def result(x: PyTree) -> PyTree:
            if not isinstance(x, Ref):
                return x
            return results[x.key] if x.output is None else tensors_in(results[x.key])[x.output]

        resolved = functools.partial(tree.map, result)
        for key, (layer, args, kwargs) in self.nodes.items():
            results[key] = layer(run.outer, *resolved(args), **resolved(kwargs))
            for spent in self._spent[key]:
                del results[spent]
        outputs = resolved(self.outputs)
        run.output_masks = [y.mask for y in tensors_in(outputs)]
        return values_of(outputs)


def chain(layers: Sequence[Layer], first: Input) -> Config:
    """Return the fields of a Model that calls `layers` one after another."""
    nodes, previous = {}, Ref("", 0)
    for number, layer in enumerate(x for x in layers if x is not first):
        nodes["", number + 1] = Node(layer, [previous], {})
        previous = Ref("", number + 1)
    labels = [first.site.name]
    return dict(inputs={("", 0): first}, labels=labels, nodes=nodes, outputs=previous)


def graph(config: Config, layers: Mapping[str, Layer], keras_2: bool) -> Config:
    """Return the fields of a functional Model, from its config and its layers by name."""
    calls = {
        (entry["name"], number): _arguments_2(node) if keras_2 else _arguments_3(node)
        for entry in config["layers"]
        for number, node in enumerate(entry["inbound_nodes"])
    }
    inputs, outputs = _refs(config["input_layers"]), _refs(config["output_layers"])

    # Keras may count the making of a model as its first call. Keras 3 does so among the outputs.
    refs = [x for x in tree.leaves((list(calls.values()), outputs)) if isinstance(x, Ref)]
    late = {name for name, x in layers.items() if isinstance(x, Model)}
    if keras_2:
        late -= {ref.name for ref in refs if ref.call == 0}
    else:
        late = {name for name in late if layers[name].site.kind != "Sequential"}

    def renumbered(x: PyTree) -> PyTree:
        is_late = isinstance(x, Ref) and x.name in late
        return Ref(x.name, max(x.call - 1, 0), x.output) if is_late else x

    outputs = tree.map(renumbered, outputs)
    nodes = {
        key: Node(layers[key[0]], *(tree.map(renumbered, call) if keras_2 else call))
        for key, call in calls.items()
    }
    sources = {ref.key: layers.get(ref.name) for ref in tree.leaves(inputs)}
    if not all(isinstance(layer, Input) for layer in sources.values()):
        raise corrupt("an input of the model is no InputLayer")
    order = _schedule([ref.key for ref in tree.leaves(outputs)], nodes, set(sources))
    labels = sorted(inputs) if isinstance(inputs, dict) else [name for name, _ in sources]
    if len(labels) != len(sources) or any(map(_is_nest, inputs if _is_list(inputs) else ())):
        raise Unreadable("has a model whose inputs are nested. Give it one list or dict of them.")
    outputs = outputs[0] if _is_list(outputs) and len(outputs) == 1 else outputs
    return dict(inputs=sources, labels=labels, nodes={k: nodes[k] for k in order}, outputs=outputs)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _is_nest(value: object) -> bool:
    return isinstance(value, list | tuple | dict)


def _is_ref(value: PyTree) -> bool:
    return _is_list(value) and [type(x) for x in value] == [str, int, int]


def _refs(value: PyTree) -> PyTree:
    return tree.map(lambda x: Ref(*x) if _is_ref(x) else x, value, is_leaf=_is_ref)


def _arguments_2(node: PyTree) -> tuple[list[PyTree], Config]:
    """Keras 2 gives the first argument alone, and repeats the others beside each of its tensors."""
    kwargs: dict[str, PyTree] = {}

    def is_entry(value: PyTree) -> bool:
        return _is_list(value) and len(value) in (3, 4) and isinstance(value[0], str)

    def argument(entry: PyTree) -> PyTree:
        name, call, output, *others = entry
        kwargs.update(*_refs(others))
        return output if name == "_CONSTANT_VALUE" else Ref(name, call, output)

    is_single = _is_list(node) and len(node) == 1
    return [tree.map(argument, node[0] if is_single else node, is_leaf=is_entry)], kwargs


def _arguments_3(node: Config) -> tuple[list[PyTree], Config]:
    def is_tensor(value: PyTree) -> bool:
        return isinstance(value, dict) and value.get("class_name") == "__keras_tensor__"

    def argument(value: PyTree) -> PyTree:
        return Ref(*value["config"]["keras_history"]) if is_tensor(value) else value

    args, kwargs = tree.map(argument, (node["args"], node["kwargs"]), is_leaf=is_tensor)
    return args, kwargs


def _schedule(outputs: list[Key], nodes: Mapping[Key, Node], inputs: set[Key]) -> list[Key]:
    """Order the nodes as Keras does, furthest from the outputs first, since some have effects."""
    depths: dict[Key, int] = {}
    of_layers: dict[str, int] = {}
    for key in reversed(list(_depth_first(outputs, nodes, inputs))):
        depth = depths[key] = of_layers[key[0]] = max(depths.get(key, 0), of_layers.get(key[0], 0))
        for need in nodes[key].needs:
            depths[need] = max(depths.get(need, 0), depth + 1)
    return sorted((key for key in depths if key not in inputs), key=lambda key: -depths[key])


def _depth_first(outputs: list[Key], nodes: Mapping[Key, Node], inputs: set[Key]) -> Iterator[Key]:
    """Yield each node after those that it needs. There is no recursion, so a chain may be long."""
    done, begun, waiting = set(inputs), set(), [(key, False) for key in reversed(outputs)]
    while waiting:
        key, is_ready = waiting.pop()
        if is_ready:
            done.add(key)
            yield key
        elif key not in done:
            if key in begun:
                raise Unreadable(f"has a cyclic config: {quoted(key[0])} needs its own output.")
            if key not in nodes:
                raise corrupt(f"its config refers to a call of {quoted(key[0])} that it lacks")
            begun.add(key)
            waiting += [(key, True), *((need, False) for need in reversed(nodes[key].needs))]
