"""`load_model` reads a Keras file's config and weights, and gives a transformed function."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from refnn import numpy as jnp
from refnn import tree
from refnn.checkpoint.files import FileName, file_name
from refnn.checkpoint.importers import hdf5, keras, sources
from refnn.checkpoint.importers.keras_weights import Config
from refnn.checkpoint.layout import Unreadable
from refnn.checkpoint.models import weights
from refnn.checkpoint.models.graph import Input, Model
from refnn.checkpoint.models.layer import Layer, Pass, Tensor, Version, role, values_of
from refnn.checkpoint.models.reader import Reader
from refnn.checkpoint.models.values import decode
from refnn.core.array import Array
from refnn.core.dtypes import DType, Shape, is_float
from refnn.core.errors import ShapeError, printable
from refnn.core.typing import Function, PyTree
from refnn.formats.protocol import precision_of
from refnn.modules.bundles import Bundles, Params, State
from refnn.modules.context import set_state
from refnn.modules.introspection import get_params
from refnn.modules.transform import transform_with_state
from refnn.random.keys import PRNGKey
from refnn.transforms.abstract import ShapeDtypeStruct, eval_shape

ACTIVITY = "activity_penalty"  # the entry of `state["~"]` for the last pass's activity regularizers


class Network:
    """The function that is transformed."""

    def __init__(self, model: Model) -> None:
        self.model, self.layers = model, list(model.walk())
        computing = (x for x in self.layers if not isinstance(x, Input))
        self._is_plain = all(x.site.dtype.name == "float32" for x in computing)
        self.has_activity = any("activity" in x.site.regularizers for x in self.layers)

    def __call__(self, *inputs: PyTree, is_training: bool = False) -> PyTree:
        return self.forward(inputs, Pass(bool(is_training), self._dtype()))

    def forward(self, inputs: tuple[PyTree, ...], shared: Pass) -> PyTree:
        given = inputs[0] if len(inputs) == 1 and _is_nest(inputs[0]) else inputs
        tensors = [Tensor(jnp.asarray(x)) for x in self.model.in_order(given)]
        try:
            outputs = values_of(self.model(shared, tensors if len(tensors) > 1 else tensors[0]))
        except ShapeError as error:  # other sizes than the file's are fine, if the layers take them
            for source, tensor in zip(self.model.inputs.values(), tensors):
                shape = tensor.value.shape
                if source.misfits(shape) and source.expectation(shape) != str(error):
                    error.add_note(source.expectation(shape))
            raise
        if self.has_activity:
            set_state(ACTIVITY, sum(shared.penalties, jnp.zeros((), "float32")))
        return outputs

    def _dtype(self) -> DType | None:
        """A model that is float32 throughout follows its params, as refnn's own layers do."""
        dtypes = {x.dtype for x in tree.leaves(get_params()) if isinstance(x, Array)}
        floats = [dtype for dtype in dtypes if is_float(dtype) and dtype.itemsize > 1]
        return jnp.result_type(*floats) if self._is_plain and floats else None

    def stores(self) -> tuple[Bundles, Bundles]:
        params: Bundles = {}
        state: Bundles = {"~": {ACTIVITY: jnp.zeros((), "float32")}} if self.has_activity else {}
        for layer in self.layers:
            for name, array in layer.arrays.items():
                store = state if name in layer.frozen else params
                store.setdefault(layer.site.path, {})[name] = array
        return params, state

    def trace(self, unknown: int) -> dict[str, list[Shape]]:
        """Run without data, with this for each unknown size. Return the layers' output shapes."""
        inputs = [
            ShapeDtypeStruct([n or unknown for n in x.batch_shape or ()], x.site.dtype)
            for x in self.model.inputs.values()
        ]
        types: dict[str, list[Shape]] = {}
        pure = transform_with_state(lambda *xs: self.forward(xs, Pass(False, None, types=types)))
        eval_shape(lambda *xs: pure.apply(*self.stores(), PRNGKey(0), *xs), *inputs)
        return types


def _is_nest(value: PyTree) -> bool:
    """Tell a dict or a list of inputs from one input that is written as a list of numbers."""
    is_list = isinstance(value, list | tuple) and all(hasattr(x, "shape") for x in value)
    return is_list or isinstance(value, Mapping)


class LoadedModel(NamedTuple):
    """What `load_model` returns. It unpacks as `apply, params, state`."""

    apply: Function
    params: Bundles
    state: Bundles

    @property
    def _network(self) -> Network:
        network: Network = vars(self.apply)["original"]
        return network

    def _weights(self, params: Params) -> Iterator[tuple[Layer, str, Array]]:
        for layer in self._network.layers:
            for name, value in params.get(layer.site.path, {}).items():
                yield layer, name, value

    def bits(self) -> dict[str, dict[str, int]]:
        """Return a tree like `params` of each weight's bits: its quantizer's, or its dtype's."""
        result: dict[str, dict[str, int]] = {}
        for layer, name, _ in self._weights(self.params):
            result.setdefault(layer.site.path, {})[name] = bits_of(layer, name)
        return result

    def constrain(self, params: Params) -> Bundles:
        """Return `params` with the file's constraints applied, as Keras does after each update."""
        result = {path: dict(bundle) for path, bundle in params.items()}
        for layer, name, value in self._weights(params):
            if constraint := layer.site.constraints.get(role(name)):
                result[layer.site.path][name] = constraint(value)
        return result

    def penalty(self, params: Params, state: State) -> Array:
        """Return what the file's regularizers add to the loss, which Keras calls `model.losses`.

        `state` is the one that `apply` has just returned, since it holds the activities' share.
        """
        total: Array = state["~"][ACTIVITY] if self._network.has_activity else jnp.zeros(())
        frozen = (row for row in self._weights(state) if row[0].is_keras_2)  # Keras 3 skips them
        for layer, name, value in [*self._weights(params), *frozen]:
            if regularizer := layer.site.regularizers.get(role(name)):
                total += regularizer(value)
        return total


def bits_of(layer: Layer, name: str) -> int:
    quantizer = layer.site.quantizers.get(role(name))
    return precision_of(quantizer) or 8 * layer.arrays[name].dtype.itemsize


def load_model(
    path: FileName,
    custom_objects: Mapping[str, Function] | None = None,
    *,
    trainable: bool | None = None,
) -> LoadedModel:
    """Return `apply, params, state` for the Keras or Larq model in an .h5 or a .keras file.

    `apply(params, state, rng, *inputs, is_training=False)` returns the outputs and the new state.
    `params` is `{layer: {weight: array}}`. Moving statistics, int8 kernels and the weights of
    frozen layers are in `state`. `trainable=True` thaws every layer, and `False` freezes all.

    Nothing in the file is run. `custom_objects` maps the name of a layer, its class, an activation
    or the like to a function to use in its place. A layer's function takes its inputs, and any of
    `config`, `weights`, `mask` and `is_training` that it has parameters for.

    Raises ValueError for a file that can't be read, or that has a layer or an option which isn't
    implemented, and names it. Without h5py this raises ImportError.
    """
    network = read_network(path, custom_objects, trainable)
    if network is None:
        raise ValueError(
            f"{file_name(path)} has no config, so it holds no model. If it is from `save_weights`, "
            "read it with `load_keras`, or save the model again with `model.save`."
        )
    return LoadedModel(transform_with_state(network).apply, *network.stores())


def read_network(
    path: FileName,
    custom_objects: Mapping[str, Function] | None = None,
    trainable: bool | None = None,
) -> Network | None:
    """Return None for a file of weights alone."""
    custom = {} if custom_objects is None else custom_objects
    if not isinstance(custom, Mapping) or not all(
        callable(x) and not isinstance(x, type) for x in custom.values()
    ):
        raise TypeError(
            "`custom_objects` maps names to functions of refnn's arrays, not to Keras's classes, "
            "as in `{'double': lambda x: 2 * x}`."
        )
    path = file_name(path)
    with (
        sources.opened(path, "a Keras file", *keras.FILE_TYPES) as source,
        keras.unpacked(path, source) as (file, config, members),
    ):
        if members:
            about = keras.json_member(members, "metadata.json")
        else:
            about = {key: x[0] for key, x in file.groups[""].items() if x}
            config = keras.parse_config(about.get("model_config", "{}"), "config")
        if not config:
            return None
        model, reader = _read(file, config, _version(about.get("keras_version", "")), custom)
        for layer in model.walk():
            _freeze(layer, trainable)
        network = Network(model)
        shapes = [x.batch_shape for x in model.inputs.values()]
        if not reader.is_custom and all(shape and all(shape[1:]) for shape in shapes):
            _try(network)
    return network


def _version(stated: str) -> Version:
    if not (match := re.match(r"([23])\.(\d+)", stated)):
        raise Unreadable(f"is from Keras {sources.quoted(stated)}, and refnn reads 2 and 3.")
    return int(match[1]), int(match[2])


def _read(
    file: hdf5.File, raw: Config, version: Version, custom: Mapping[str, Function]
) -> tuple[Model, Reader]:
    """Few files mark their shared layers. Layers that look alike are one, if the weights agree."""
    is_h5 = "model_config" in file.groups[""]
    is_marked = is_h5 and (2, 6) <= version < (3, 0) and raw["class_name"] != "Sequential"
    twins: set[str] = set()
    for may_tie in True, True, False:  # tie all, then all but the twins, then none
        ties = (lambda name: name not in twins) if may_tie and not is_marked else lambda name: False
        reader, config = Reader(version, custom, ties), decode(raw)
        model = reader.model(config)
        try:
            bind = weights.bind_in_order if is_h5 else weights.bind_by_path
            bind(model, file, keras.find_weights(file, config))
            break
        except weights.Mismatch as mismatch:
            if not reader.has_guessed:
                raise
            twins.update(mismatch.twins)
    return model, reader


def _freeze(layer: Layer, trainable: bool | None) -> None:
    if trainable is not None:
        layer.site = layer.site._replace(trainable=trainable, is_trained=trainable)
    for name, array in layer.arrays.items():
        source = layer.arrays.get(name.removesuffix("_scale"), array)  # int8 comes with a scale
        if not (weights.is_trained(layer, name) and is_float(source.dtype)):
            layer.frozen.add(name)


def _try(network: Network) -> None:
    """Find out now, and not at the first call, whether the layers and weights fit together."""
    batch_sizes = [x.batch_shape[0] for x in network.model.inputs.values() if x.batch_shape]
    try:
        network.trace(max(size or 1 for size in batch_sizes))
    except (ValueError, TypeError, IndexError, NotImplementedError) as error:
        reason = " ".join([str(error), *getattr(error, "__notes__", ())])
        raise Unreadable(f"has a model that can't run: {printable(reason[:1000])}") from error
