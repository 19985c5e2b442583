"""Makes files laid out as Haiku, Trax and Keras programs lay them out, without those frameworks."""

import copyreg
import gzip
import io
import json
import pickle
import sys
import zipfile
from types import ModuleType
from unittest import mock

import numpy as np
import pytest


class Foreign:
    """Pickles as the call `name(*args)`, or with `new` as an instance of that class."""

    def __init__(self, name, *args, state=None, new=False):
        self.name, self.args, self.state, self.new = name, args, state, new


def pickled(value, protocol=4):
    class Pickler(pickle.Pickler):
        def reducer_override(self, obj):
            if not isinstance(obj, Foreign):
                return NotImplemented
            path, _, name = obj.name.rpartition(".")
            if not getattr(sys.modules.get(path), "stands_in", False):
                sys.modules[path] = ModuleType(path)
                sys.modules[path].stands_in = True
                sys.modules.setdefault(path.partition(".")[0], sys.modules[path])
            kind = type(name, (Foreign,), {"__module__": path})
            kind = vars(sys.modules[path]).setdefault(name, kind)
            if obj.new:
                obj.__class__ = kind  # pickle checks that
                return copyreg.__newobj__, (kind, *obj.args), obj.state
            return kind, obj.args, obj.state

    file = io.BytesIO()
    with mock.patch.dict(sys.modules):
        Pickler(file, protocol).dump(value)
    return file.getvalue()


def jax_array(value, maker="jax._src.array._reconstruct_array", **noted):
    return Foreign(maker, *value.__reduce__(), {"weak_type": False, **noted})


def shape_dtype(shape, dtype):
    slots = {"shape": shape, "dtype": dtype}
    return Foreign("trax.shapes.ShapeDtype", state=(None, slots), new=True)


def records(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def npz(arrays, save=np.savez):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def trax_checkpoint(folder, weights, companion=False, **rest):
    """Write `model.pkl.gz`, and return its path."""
    if companion:
        (folder / "model.weights.npy.gz").write_bytes(gzip.compress(records(*weights)))
    contents = {"flat_weights": 2 if companion else weights, **rest}
    (folder / "model.pkl.gz").write_bytes(gzip.compress(pickled(contents)))
    return folder / "model.pkl.gz"


def hdf5(datasets, attributes=()):
    file = io.BytesIO()
    with pytest.importorskip("h5py").File(file, "w") as root:
        for name, value in datasets.items():
            root[name] = value
        for group, values in dict(attributes).items():
            root.require_group(group or "/").attrs.update(values)
    return file.getvalue()


def keras_h5(layers, root=""):
    """The older layout. `layers` has each weight under its full name, as in `dense/kernel:0`."""
    datasets = {f"{root}/{at}/{name}": x for at in layers for name, x in layers[at].items()}
    attributes = {f"{root}/{at}": {"weight_names": list(layers[at])} for at in layers}
    if root:
        datasets["optimizer_weights/iteration:0"] = 7
    return hdf5(datasets, attributes | {root: {"layer_names": np.array(list(layers), "S")}})


def layer(class_name, name, **config):
    return {"class_name": class_name, "config": {"name": name, **config}}


def keras_archive(model, groups):
    """The newer layout. `groups` has a list of arrays for each path, as in `layers/dense_1`."""
    datasets = {f"{at}/vars/{i}": x for at in groups for i, x in enumerate(groups[at])}
    weights = hdf5(datasets, {"vars": {}})
    return zipped({"config.json": json.dumps(model), "model.weights.h5": weights})
