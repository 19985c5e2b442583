"""Keras's and Larq's layers. A class says, as `kinds`, which of theirs it implements."""

from importlib import import_module

from refnn.checkpoint.importers.keras_weights import Config
from refnn.checkpoint.models.layer import Layer
from refnn.checkpoint.models.layers.operations import Operation

_FAMILIES = """activations attention convolution dense local merging noise normalization pooling
    recurrent reshaping wrappers"""

for _family in _FAMILIES.split():
    import_module(f"{__name__}.{_family}")


def class_for(entry: Config) -> type[Layer] | None:
    """Return the class that implements an entry of a config, if any does."""
    kind = entry["class_name"]
    # Keras 3 has an operation `Add` as well as a layer. Only layers can be trainable.
    is_layer = "trainable" in entry["config"] or kind == "InputLayer"
    if not is_layer and ".ops." in entry.get("module", ".ops.") and Operation.named(kind):
        return Operation
    return next((cls for kinds, cls in Layer.REGISTRY if kinds.fullmatch(kind)), None)
