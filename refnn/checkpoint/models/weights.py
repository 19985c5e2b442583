"""Which array of the file is which weight of which layer.

A .keras file has a path for each. An .h5 file has one list for each of the model's own layers, in
which the weights of the layers within stand in Keras's order, under names that only hint at them.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Set

from refnn.checkpoint.importers import hdf5
from refnn.checkpoint.importers.keras import Found, shortened
from refnn.checkpoint.importers.sources import quoted
from refnn.checkpoint.layout import Unreadable
from refnn.checkpoint.models.custom import Custom
from refnn.checkpoint.models.graph import Model
from refnn.checkpoint.models.layer import Layer

Entry = tuple[list[str], str]  # the path of a weight, and its dataset


class Mismatch(Unreadable):
    """The config and the weights disagree. `twins` names layers that were wrongly taken for one."""

    def __init__(self, reason: str, twins: Set[str] = frozenset()) -> None:
        self.twins = twins
        super().__init__(
            f"has weights that don't match its config: {reason}. `load_keras` reads them alone."
        )


def bind_by_path(model: Model, file: hdf5.File, found: Found) -> None:
    """Give each layer its arrays from a .keras file."""
    owners = {layer.site.scopes: layer for layer in model.walk()}
    for first, rest, dataset in found:
        path = (first, *rest)
        depth = next(n for n in reversed(range(len(path))) if path[:n] in owners)
        layer = owners[path[:depth]]
        if _is_metric(path) or (
            isinstance(layer, Model) and path[depth] in ("optimizer", "metrics")
        ):
            continue
        if isinstance(layer, Custom):
            name = "_".join(path[depth:])
        else:  # as in `cell/kernel` and `_query_dense/kernel`
            name = re.sub(r"^_|^cell_|_dense(?=_)", "", "_".join(path[depth:]))
        layer.arrays[name] = file.read(dataset)
    for layer in owners.values():
        _check(layer)


def bind_in_order(model: Model, file: hdf5.File, found: Found) -> None:
    """Give each layer its arrays from an .h5 file."""
    lists: dict[str, list[Entry]] = defaultdict(list)
    for layer_name, path, dataset in found:
        if not _is_metric(path):
            lists[layer_name].append((path, dataset))
    paths: dict[tuple[Layer, str], list[str]] = {}
    twins = set()
    for top in dict.fromkeys(model.layers):
        pool = _Pool(lists.pop(top.site.name, []))
        for layer, name, (path, dataset) in _shares(list(top.walk()), pool):
            # Each model lists a layer that it shares, with the same paths and values.
            array = file.read(dataset)
            earlier = layer.arrays.setdefault(name, array)
            is_same = earlier is array or earlier.numpy().tobytes() == array.numpy().tobytes()
            if paths.setdefault((layer, name), path) != path or not is_same:
                twins.add(layer.site.name)
    if twins:
        raise Mismatch(f"the shared layer {quoted(min(twins))} has two sets of weights", twins)
    for name in lists:
        raise Mismatch(f"{quoted(name)} has weights, but is no layer")
    for layer in model.walk():
        _check(layer)


def _shares(layers: list[Layer], pool: "_Pool") -> Iterator[tuple[Layer, str, Entry]]:
    """Yield each weight with its layer and its name. The caller binds one before the next."""
    for layer in layers:
        if isinstance(layer, Custom):
            for name, entry in pool.take_all(layer.site.name if len(layers) > 1 else None):
                yield layer, name, entry
    wanted = [(layer, name) for layer in layers for name in layer.weight_names()]
    for layer, name in sorted(wanted, key=lambda pair: not is_trained(*pair)):
        yield layer, name, pool.take(layer, name)
        if layer.arrays[name].dtype.name == "int8":
            yield layer, f"{name}_scale", pool.take(layer, "scale")
    for name, _ in pool.take_all(None):
        raise Mismatch(f"{quoted(layers[0].site.name)} has the unknown weight {quoted(name)}")


def is_trained(layer: Layer, name: str) -> bool:
    """Whether Keras would train this weight, if it isn't quantized."""
    return layer.site.is_trained and name not in layer.STATISTICS.split()


class _Pool:
    """The weights of one list that no layer has taken yet."""

    def __init__(self, entries: list[Entry]) -> None:
        self._left = dict(enumerate(entries))
        self._queues: dict[tuple[str | None, str | None], deque[int]] = defaultdict(deque)
        for number, (path, _) in self._left.items():
            for scope in {None, *path[:-1]}:
                self._queues[scope, _last_word(path[-1])].append(number)
            self._queues[None, None].append(number)

    def take(self, layer: Layer, name: str) -> Entry:
        """Take the first whose path has the layer's name and the weight's; failing that, less."""
        word = _last_word(name)
        for key in (layer.site.name, word), (None, word), (None, None):
            while self._queues[key]:
                if entry := self._left.pop(self._queues[key].popleft(), None):
                    return entry
        raise Mismatch(f"{quoted(layer.site.name)} lacks its {name}")

    def take_all(self, scope: str | None) -> list[tuple[str, Entry]]:
        """Take those under `scope`, or all. Return their names within it, and their entries."""
        chosen = [n for n, (path, _) in self._left.items() if scope is None or scope in path[:-1]]
        entries = [self._left.pop(number) for number in chosen]
        return list(zip(shortened([path for path, _ in entries], "_"), entries))


def _last_word(name: str) -> str:
    """Keras 3 calls a `depthwise_kernel` just `kernel`, and a repeated name may get a number."""
    return re.sub(r"_\d+$", "", name).rpartition("_")[2]


def _is_metric(path: Iterable[str]) -> bool:
    """Larq's quantizers may count flips."""
    return "flip_ratio" in path


def _check(layer: Layer) -> None:
    if isinstance(layer, Custom):
        return
    names = layer.weight_names()
    quantized = [x for x in names if x in layer.arrays and layer.arrays[x].dtype.name == "int8"]
    if quantized and not layer.TAKES_INT8:
        raise Mismatch(f"{quoted(layer.site.name)} can't have an int8 {quantized[0]}")
    names += [f"{name}_scale" for name in quantized]
    if set(names) != set(layer.arrays):
        has = ", ".join(map(quoted, list(layer.arrays)[:10])) or "none"
        raise Mismatch(
            f"{quoted(layer.site.name)} needs {', '.join(names) or 'none'}, but has {has}"
        )
    layer.arrays = {name: layer.arrays[name] for name in names}
