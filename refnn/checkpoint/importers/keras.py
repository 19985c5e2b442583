"""Keras, and so Larq, has two layouts within HDF5.

The older lists its layers and their weights by name. The newer, which a .keras archive holds,
calls a layer after its class and numbers its weights, so the names come from the model's config.
"""

import itertools
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from refnn.checkpoint.files import FileName, file_name
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers import hdf5
from refnn.checkpoint.importers.sources import archive, corrupt, opened, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.core.array import Array

Weights = dict[str, dict[str, Array]]
Found = Iterator[tuple[str, list[str], str]]  # a layer, the path of its weight, and the dataset

WEIGHTS_MEMBER = "model.weights.h5"
MAX_CONFIG = 32 * 2**20  # bytes; a thousand layers take about one million
_TOP_LEVEL = "top_level_model_weights"

# The weights of each kind of layer, in the order that Keras numbers them.
_WEIGHT_NAMES = {
    r"(quant)?depthwiseconv\dd": ["depthwise_kernel", "bias"],
    r"(quant)?separableconv\dd": ["depthwise_kernel", "pointwise_kernel", "bias"],
    r"(quant)?(conv\dd(transpose)?|locallyconnected\dd|dense)": ["kernel", "bias"],
    r"(einsum|query|key|value|output)dense": ["kernel", "bias"],
    r"batchnormalization": ["gamma", "beta", "moving_mean", "moving_variance"],
    r"(layer|group)normalization": ["gamma", "beta"],
    r"normalization": ["mean", "variance", "count"],
    r"embedding": ["embeddings"],
    r"prelu": ["alpha"],
    r"cell": ["kernel", "recurrent_kernel", "bias"],
}
_SWITCHES = {"gamma": "scale", "beta": "center"}  # the options that leave a weight out


def load_keras(path: FileName) -> Weights:
    """Return `{layer: {weight: array}}` from a Keras or Larq file: .h5, .weights.h5 or .keras.

    Layers without weights are left out, and so is the optimizer. Nothing in the file is run. One
    that can't be read raises ValueError, which says why. Without h5py this raises ImportError.
    """
    path = file_name(path)
    with opened(path, "a Keras file", FileType.HDF5, FileType.ZIP) as source:
        if source.kind is FileType.HDF5:
            return read_hdf5(path, source.limit)
        return read_archive(archive(source), source.limit)


def read_archive(members: zipfile.ZipFile, limit: int) -> Weights:
    if WEIGHTS_MEMBER not in members.namelist():
        raise Unreadable(
            f"is a zip archive, but no .keras file: it lacks {WEIGHTS_MEMBER}. Read an .npz file "
            "with `load_haiku`."
        )
    model = {}
    if "config.json" in members.namelist():
        if members.getinfo("config.json").file_size > MAX_CONFIG:
            raise Unreadable(f"has a config.json past the limit of {MAX_CONFIG >> 20} MiB.")
        try:
            with members.open("config.json") as config:
                model = json.loads(config.read(MAX_CONFIG))
        except RecursionError:
            raise Unreadable("has a config.json that is nested too deep to read.") from None
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, WEIGHTS_MEMBER)
        with members.open(WEIGHTS_MEMBER) as packed, open(copy, "wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        return read_hdf5(copy, limit, model)


def read_hdf5(path: str, limit: int, model: Any = None) -> Weights:
    layers: dict[str, dict[tuple[str, ...], Array]] = defaultdict(dict)
    with hdf5.opened(path, limit) as file:
        root = next((at for at in ("", "model_weights") if _names(file, at, "layer")), None)
        found = _numbered(file, model or {}) if root is None else _listed(file, root)
        for layer, parts, dataset in found:
            if tuple(parts) in layers[layer]:
                raise corrupt(f"two weights of the layer {quoted(layer)} have one name")
            layers[layer][tuple(parts)] = file.read(dataset)
    return {layer: _shortened(weights) for layer, weights in layers.items()}


def _shortened(weights: dict[tuple[str, ...], Array]) -> dict[str, Array]:
    """Drop the scopes that all of a layer's weights share: `lstm/lstm_cell/bias` is `bias`."""
    levels = zip(*[parts[:-1] for parts in weights])
    shared = len(list(itertools.takewhile(lambda scopes: len(set(scopes)) == 1, levels)))
    return {"/".join(parts[shared:]): array for parts, array in weights.items()}


def _names(file: hdf5.File, group: str, of: str) -> list[str]:
    """An attribute that would be too long for HDF5 is stored in numbered pieces."""
    attributes = file.groups.get(group, {})
    pieces = (attributes.get(f"{of}_names{i}") for i in itertools.count())
    joined = [name for piece in itertools.takewhile(bool, pieces) for name in piece or ()]
    return attributes.get(f"{of}_names", joined)


def _listed(file: hdf5.File, root: str) -> Found:
    for layer in dict.fromkeys([*_names(file, root, "layer"), _TOP_LEVEL]):
        group = f"{root}/{layer}".lstrip("/")
        if group not in file.groups and layer != _TOP_LEVEL:
            raise corrupt(f"it lists the layer {quoted(layer)}, but doesn't have it")
        for weight in _names(file, group, "weight"):
            yield layer, weight.removesuffix(":0").split("/"), f"{group}/{weight}"


def _numbered(file: hdf5.File, model: Any) -> Found:
    if "vars" not in file.groups and "layers" not in file.groups:
        raise Unreadable("is an HDF5 file, but holds no Keras weights. Read it with h5py.")
    counts = Counter(
        match[1]
        for name in file.datasets
        if (match := re.fullmatch(r"(?!optimizer/|metrics/)((?:.*/)?vars)/\d+", name))
    )
    owners = {group: _owner(file, group, model) for group in counts}
    for group in sorted(counts, key=lambda group: owners[group][0]):
        _, scopes, kind, config = owners[group]
        layer, *within = scopes or [_TOP_LEVEL]
        for i, name in enumerate(_weight_names(kind, config, counts[group])):
            yield layer, [*within, name], f"{group}/{i}"


def _owner(file: hdf5.File, group: str, entry: Any) -> tuple[list[int], list[str], str, Any]:
    """Follow a group's path through the config: its position, names, kind of layer and options."""
    position, scopes, kind, parent = [], [], "", ""
    for step in re.findall(r"((?:layers/)?[^/]+)/", group):
        config, index = entry.get("config", {}), -1
        kind = _plain(re.sub(r"^layers/|_\d+$", "", step))
        if step.startswith("layers/"):
            index, entry, name = _layer(file, parent, step, config.get("layers", []))
        else:  # an attribute, such as a wrapper's `layer`
            entry, name = config[step] if isinstance(config.get(step), dict) else {}, step
            kind = kind if step == "cell" else _plain(entry.get("class_name", kind))
        position.append(index)
        scopes.append(name)
        parent += f"{step}/"
    return position, scopes, kind, entry.get("config", {})


def _layer(file: hdf5.File, parent: str, step: str, listed: list[Any]) -> tuple[int, Any, str]:
    """Find a layer such as `layers/dense_1`, the second Dense: its index, entry and name."""
    stem = re.sub(r"_\d+$", "", step)
    alike = [
        (i, x) for i, x in enumerate(listed) if f"layers/{_plain(x['class_name'])}" == _plain(stem)
    ]
    steps = [f"{stem}_{n}" if n else stem for n in range(len(alike))]
    [name] = file.groups.get(f"{parent}{step}/vars", {}).get("name", [""])  # from Keras 3 on
    # Keras 2 doesn't count a layer that it has met in another model, and then numbers tell nothing.
    all_counted = bool(steps) and parent + steps[-1] in file.groups
    for numbered, (index, entry) in zip(steps, alike):
        if entry["config"]["name"] == name or (not name and all_counted and numbered == step):
            return index, entry, entry["config"]["name"]
    name = name or step.removeprefix("layers/")
    taken = f"{parent}{name}/vars" in file.groups or any(
        x["config"]["name"] == name for x in listed
    )
    return len(listed), {}, step if taken else name


def _plain(name: str) -> str:
    """Spell `Conv2DTranspose` and `conv2d_transpose` alike."""
    return name.replace("_", "").lower()


def _weight_names(kind: str, config: Any, count: int) -> list[str]:
    """A layer whose weights can't be told apart keeps their numbers."""
    names = next((v for pattern, v in _WEIGHT_NAMES.items() if re.fullmatch(pattern, kind)), [])
    names = [name for name in names if config.get(_SWITCHES.get(name), True)]
    if names[count:] == ["bias"]:
        names.pop()
    return names if len(names) == count else list(map(str, range(count)))
