"""Keras, and so Larq, has two layouts within HDF5.

The older lists its layers and their weights by name. The newer, which a .keras archive holds,
calls a layer after its class and numbers its weights, so the names come from the model's config.
"""

import itertools
import json
import re
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from refnn.checkpoint.files import FileName, file_name
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers import hdf5
from refnn.checkpoint.importers.keras_weights import Config, weight_names
from refnn.checkpoint.importers.sources import Source, archive, corrupt, opened, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.core.array import Array

Weights = dict[str, dict[str, Array]]
Unpacked = tuple[hdf5.File, Config, zipfile.ZipFile | None]
Found = Iterator[tuple[str, list[str], str]]  # a layer, the path of its weight, and the dataset

FILE_TYPES = FileType.HDF5, FileType.ZIP
WEIGHTS_MEMBER = "model.weights.h5"
MAX_CONFIG = 32 * 2**20  # bytes; a thousand layers take about one million
_TOP_LEVEL = "top_level_model_weights"
_LAYER_LISTS = "layers", "_layer_checkpoint_dependencies"  # the second until Keras 2.14
_PROJECTIONS = "query", "key", "value", "output"  # of an attention layer


def load_keras(path: FileName) -> Weights:
    """Return `{layer: {weight: array}}` from a Keras or Larq file: .h5, .weights.h5 or .keras.

    Layers without weights are left out, and so is the optimizer. Nothing in the file is run. One
    that can't be read raises ValueError, which says why. Without h5py this raises ImportError.
    """
    path = file_name(path)
    with opened(path, "a Keras file", *FILE_TYPES) as source:
        return read_weights(path, source)


def read_weights(path: str, source: Source) -> Weights:
    layers: dict[str, dict[tuple[str, ...], Array]] = defaultdict(dict)
    with unpacked(path, source) as (file, model, _):
        for layer, parts, dataset in find_weights(file, model):
            if tuple(parts) in layers[layer]:
                raise corrupt(f"two weights of the layer {quoted(layer)} have one name")
            layers[layer][tuple(parts)] = file.read(dataset)
    return {
        layer: dict(zip(shortened(list(weights), "/"), weights.values()))
        for layer, weights in layers.items()
    }


@contextmanager
def unpacked(path: str, source: Source) -> Iterator[Unpacked]:
    """Open the HDF5 file. If a .keras archive held it, give its config and the archive too."""
    if source.kind is FileType.HDF5:
        with hdf5.opened(path, source.limit) as file:
            yield file, {}, None
        return
    members = archive(source)
    if WEIGHTS_MEMBER not in members.namelist():
        raise Unreadable(
            f"is a zip archive, but no .keras file: it lacks {WEIGHTS_MEMBER}. Read an .npz file "
            "with `load_haiku`."
        )
    config = json_member(members, "config.json")
    with (
        tempfile.TemporaryDirectory() as folder,
        hdf5.opened(members.extract(WEIGHTS_MEMBER, folder), source.limit) as file,
    ):
        yield file, config, members


def json_member(members: zipfile.ZipFile, name: str) -> Config:
    """An archive that lacks it gives an empty dict."""
    if name not in members.namelist():
        return {}
    with members.open(name) as member:
        return parse_config(member.read(MAX_CONFIG + 1), name)


def parse_config(text: str | bytes, name: str) -> Config:
    if len(text) > MAX_CONFIG:
        raise Unreadable(f"has a {name} past the limit of {MAX_CONFIG >> 20} MiB.")
    try:
        config: Config = json.loads(text)
    except RecursionError:
        raise Unreadable(f"has a {name} that is nested too deep to read.") from None
    return config


def find_weights(file: hdf5.File, model: Config) -> Found:
    """List the weights of either layout."""
    root = next((at for at in ("", "model_weights") if _names(file, at, "layer")), None)
    return _Numbered(file).weights(model) if root is None else _listed(file, root)


def shortened(paths: Sequence[Sequence[str]], joint: str) -> list[str]:
    """Drop the scopes that all of a layer's weights share: `lstm/lstm_cell/bias` is `bias`."""
    levels = zip(*[parts[:-1] for parts in paths])
    shared = len(list(itertools.takewhile(lambda scopes: len(set(scopes)) == 1, levels)))
    return [joint.join(parts[shared:]) for parts in paths]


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


class _Layer(NamedTuple):
    """What is known of a layer in the newer layout."""

    position: tuple[int, ...]  # in the model, at each level
    scopes: tuple[str, ...]
    kind: str  # its class as `_plain` spells it, or "" if that is unknown, or known to be a user's
    config: Config


class _Numbered:
    """The newer layout. A step of a path is an attribute, or a list's member named by its class."""

    def __init__(self, file: hdf5.File) -> None:
        # On Windows, Keras 2 joins the steps with backslashes.
        groups = {name.replace("\\", "/"): x for name, x in file.groups.items()}
        self._file = file
        self._paths = {name[:i] for name in groups for i, x in enumerate(f"{name}/") if x == "/"}
        self._names = {name: x["name"][0] for name, x in groups.items() if x.get("name")}
        self._weights: dict[str, dict[str, str]] = defaultdict(dict)  # datasets, by owner and key
        for dataset in sorted(file.datasets, key=lambda name: (len(name), name)):
            pattern = r"(?!optimizer/|metrics/)((?:[^/]+/)*?)vars/(.+)"
            if match := re.fullmatch(pattern, dataset.replace("\\", "/")):
                self._weights[match[1]][match[2]] = dataset

    def weights(self, model: Config) -> Found:
        if self._paths.isdisjoint(["vars", *_LAYER_LISTS]):
            raise Unreadable("is an HDF5 file, but holds no Keras weights. Read it with h5py.")
        owners = {path: self._follow(path, model) for path in sorted(self._weights)}
        for path, owner in sorted(owners.items(), key=lambda item: item[1].position):
            layer, *within = owner.scopes or [_TOP_LEVEL]
            datasets = self._weights[path]
            dtypes = [self._file.datasets[x][0] for x in datasets.values()]
            numbered = list(datasets) == [str(i) for i in range(len(datasets))]
            names = weight_names(owner.kind, owner.config, dtypes) if numbered else None
            for name, dataset in zip(names or datasets, datasets.values()):
                yield layer, [*within, name], dataset

    def _follow(self, path: str, model: Config) -> _Layer:
        """Go from the model to the layer at `path`, and through the config beside it."""
        layer, at, steps = _Layer((), (), "", model.get("config", {})), "", path.split("/")[:-1]
        while steps:
            step = steps.pop(0)
            # Every layer has `vars`, though it be empty, and a list has none.
            may_be_list = step in (*_LAYER_LISTS, "cells") or not (layer.kind and layer.config)
            if steps and may_be_list and f"{at}{step}/vars" not in self._paths:
                member = steps.pop(0)
                layer = self._member(layer, at, step, member)
                at += f"{step}/{member}/"
            else:
                kind, config = self._attribute(layer, at, step)
                layer = _Layer((*layer.position, -1), (*layer.scopes, step), kind, config)
                at += f"{step}/"
        return layer

    def _attribute(self, owner: _Layer, at: str, step: str) -> tuple[str, Config]:
        """An attribute's name says nothing of its class, unless Keras itself chose that name."""
        entry = owner.config.get(step)
        if owner.kind == "bidirectional":  # which holds copies of its `layer`
            entry = entry or owner.config.get("layer")
        if isinstance(entry, dict) and "class_name" in entry:
            return kind_of(entry), entry.get("config", {})
        bias = {key: x for key, x in owner.config.items() if key == "use_bias" and owner.kind}
        if step == "cell" and re.fullmatch(r"lstm|gru|simplernn|convlstm\dd", owner.kind):
            return f"{owner.kind}cell", bias
        name = self._names.get(f"{at}{step}/vars", "")  # from Keras 3 on
        if step == "cell" and re.fullmatch(r"(lstm|gru|simple_rnn)_cell", name):
            return _plain(name), {}
        is_projection = re.fullmatch(r"_?(query|key|value|output|gate)_dense", step)
        if is_projection and self._is_attention(owner, at):
            return "einsumdense", bias
        return "", {}

    def _is_attention(self, layer: _Layer, at: str) -> bool:
        """Within a custom layer it has no config, and is told by four kernels with heads."""
        if layer.kind:
            return layer.kind in ("multiheadattention", "groupedqueryattention")
        return all(
            any(
                len(self._file.datasets[kernel][1]) == 3
                for step in (f"{name}_dense", f"_{name}_dense")
                if (kernel := self._weights.get(f"{at}{step}/", {}).get("0"))
            )
            for name in _PROJECTIONS
        )

    def _member(self, owner: _Layer, at: str, listing: str, step: str) -> _Layer:
        """Find a layer such as `dense_1`, the second Dense of its list."""
        of_model = listing in _LAYER_LISTS
        key = "layers" if of_model else "cells"
        listed = owner.config.get(key) if of_model or listing == key else None
        if not isinstance(listed, list) or not all(isinstance(x, dict) for x in listed):
            listed = []  # a custom layer's config may use that word for anything
        stem = re.sub(r"_\d+$", "", step)
        alike = [(i, x) for i, x in enumerate(listed) if _plain(x["class_name"]) == _plain(stem)]
        steps = [f"{stem}_{n}" if n else stem for n in range(len(alike))]
        name = self._names.get(f"{at}{listing}/{step}/vars", "")  # from Keras 3 on
        # Keras 2 doesn't count a layer that it has met in another model, and then numbers mislead.
        all_counted = bool(steps) and f"{at}{listing}/{steps[-1]}" in self._paths
        for numbered, (i, entry) in zip(steps, alike):
            config = entry["config"]
            if config.get("name") == name or (not name and all_counted and numbered == step):
                index, name, kind = i, config.get("name", step), kind_of(entry)
                break
        else:
            index, config, name = len(listed), {}, name or step
            kind = _plain(stem) if all(kind_of(x) for _, x in alike) else ""
            names = [x["config"].get("name") for x in listed]
            if name in names or f"{at}{name}/vars" in self._paths:
                name = f"{listing}/{step}"
        scopes = (name,) if of_model else (listing, step)
        return _Layer((*owner.position, index), (*owner.scopes, *scopes), kind, config)


def kind_of(entry: Config) -> str:
    """Return a layer's class as `_plain` spells it, or "" for a user's, even one called Dense."""
    module = entry.get("module", "keras") or ""
    return _plain(entry["class_name"]) if re.match(r"(tf_)?keras\b|larq\b", module) else ""


def _plain(name: str) -> str:
    """Spell `Conv2DTranspose` and `conv2d_transpose` alike."""
    plain = name.replace("_", "").lower()
    return plain.replace("groupquery", "groupedquery")  # a config may have either
