"""A layer is a dataclass whose fields are the keys of its config, with a method `call`.

Layers are made once, as the file is read. Each call of one opens a module under the layer's path,
so hooks, policies and summaries see it as they see any other.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, dataclass_transform

from refnn import tree
from refnn.checkpoint.importers.keras_weights import Config
from refnn.core.array import Array
from refnn.core.dtypes import DType, as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import Function, PyTree
from refnn.formats.packed import Packed, decoded
from refnn.formats.reading import quantize
from refnn.mixed_precision.module_policies import current_policy
from refnn.mixed_precision.policy import Policy
from refnn.modules.context import get_parameter, get_state
from refnn.modules.hook_contexts import GetterContext
from refnn.modules.hooks import PARAMETER_GETTERS
from refnn.modules.module import Module
from refnn.modules.naming import force_name
from refnn.quant.getters import read_parameter

Unary = Callable[[Array], Array]
Version = tuple[int, int]

MAX_AXIS = 2**25
COMMON_KEYS = "name", "trainable", "dtype", "batch_input_shape"  # any layer's config may have them


@dataclass(eq=False)
class Tensor:
    """What flows between layers: a value, and a mask that says which of its steps count."""

    value: PyTree
    mask: Array | None = None


class Site(NamedTuple):
    """What the reader knows of any layer."""

    kind: str  # its class in the file
    name: str
    path: str  # in params and state
    scopes: tuple[str, ...]  # under which a .keras file has its weights
    version: Version  # of the Keras that saved it
    trainable: bool  # by its own config
    is_trained: bool  # which the layers around it may forbid
    dtype: DType  # to compute in
    # By role: a `kernel_constraint` is `constraints["kernel"]`.
    quantizers: dict[str, Unary]
    constraints: dict[str, Unary]
    regularizers: dict[str, Unary]


@dataclass_transform(kw_only_default=True, eq_default=False)
class _Declared:
    """Makes each subclass a dataclass, and lists it under the `kinds` that it implements."""

    REGISTRY: ClassVar[list[tuple[re.Pattern[str], type]]] = []

    def __init_subclass__(cls, kinds: str = "") -> None:
        dataclass(cls, kw_only=True, eq=False, repr=False)
        if kinds:
            cls.REGISTRY.append((re.compile(kinds), cls))


class Layer(_Declared):
    """A field's type says which values are implemented, and the reader refuses the others."""

    site: Site
    arrays: dict[str, Array] = field(default_factory=dict, init=False)  # the file's, by name
    frozen: set[str] = field(default_factory=set, init=False)  # those of them that are state

    call: ClassVar[Function]  # (run, *inputs, **the call's other arguments)
    INERT: ClassVar[str] = ""  # keys of the config that change no result
    RENAMED: ClassVar[Mapping[str, str]] = {}  # keys of the config, and the fields that take them
    STATISTICS: ClassVar[str] = ""  # weights that no gradient trains
    CASTS_INPUTS: ClassVar[bool] = True
    KEEPS_MASK: ClassVar[bool] = False
    TAKES_INT8: ClassVar[bool] = False

    @classmethod
    def respelled(cls, options: Config) -> Config:
        """Return a config with the keys that the fields have."""
        return {cls.RENAMED.get(key, key): x for key, x in options.items()}

    def weight_names(self) -> list[str]:
        """Its own, in Keras's order."""
        return []

    def parts(self) -> Sequence["Layer"]:
        """The layers directly within it."""
        return ()

    def walk(self) -> Iterator["Layer"]:
        """It and all the layers within it, depth first, each once."""
        seen, waiting = set(), [self]
        while waiting:
            if (layer := waiting.pop()) not in seen:
                seen.add(layer)
                yield layer
                waiting += reversed(layer.parts())

    @functools.cached_property
    def cost(self) -> int:
        """How many calls of layers one call of it makes. A layer's further inputs count too."""
        return 1 + sum(part.cost for part in self.parts())

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.call)

    def arguments(self, args: Sequence[PyTree], kwargs: Config) -> dict[str, PyTree]:
        """Name the arguments of a call. Raises TypeError for one that isn't implemented."""
        return dict(list(self.signature.bind(None, *args, **kwargs).arguments.items())[1:])

    @property
    def rank(self) -> int:
        """The number of spatial axes, as the name of its class gives it."""
        return int(re.findall(r"(\d)D", self.site.kind)[0])

    @property
    def is_keras_2(self) -> bool:
        return self.site.version[0] == 2

    def __call__(
        self,
        outer: "Pass",
        /,
        *args: PyTree,
        training: bool | None = None,
        mask: PyTree = None,
        **kwargs: PyTree,
    ) -> PyTree:
        """Take trees of Tensors, and give one. `training` and `mask` overrule the usual ones."""
        # Keras 3 once recorded the default of `training` with each call, and then overruled it.
        if training is not None and not (3, 0) <= self.site.version < (3, 16):
            outer = dataclasses.replace(outer, training=bool(training))
        run = Run(self, outer, self.arguments(args, kwargs), values_of(mask))
        module = _module_class(self.site.kind)(force_name(self.site.path), run)
        outputs = module(*values_of(args), **values_of(kwargs))
        leaves, structure = tree.flatten(outputs)
        masks = [*run.output_masks, *[None] * len(leaves)]
        # A layer that does nothing, as dropout may, hands on the very Tensor that it got.
        given = {(id(x.value), id(x.mask)): x for x in tensors_in(run.tensors)}
        return structure.unflatten(
            given.get((id(y), id(m)), Tensor(y, m)) for y, m in zip(leaves, masks)
        )


def tensors_in(values: PyTree) -> list[Tensor]:
    return [x for x in tree.leaves(values) if isinstance(x, Tensor)]


def values_of(values: PyTree) -> PyTree:
    return tree.map(lambda x: x.value if isinstance(x, Tensor) else x, values)


def role(weight: str) -> str:
    """Return the word by which a config's keys refer to a weight, as in `recurrent_constraint`."""
    first, *_, last = weight.split("_") * 2
    return first if first in ("recurrent", "depthwise", "pointwise") else last


@dataclass(frozen=True)
class Pass:
    """What all the layers of one forward pass share."""

    training: bool
    dtype: DType | None  # if set, layers compute in it, and not in their own
    penalties: list[Array] = field(default_factory=list)  # of activity regularizers
    types: dict[str, PyTree] | None = None  # if set, it collects each layer's outputs' shapes


class Run:
    """One call of one layer. It gives `call` the layer's weights, and takes its outputs' masks."""

    def __init__(self, layer: Layer, outer: Pass, tensors: dict[str, PyTree], mask: PyTree) -> None:
        self.layer, self.outer, self.tensors = layer, outer, tensors
        self.training = outer.training
        self.is_mask_stated = mask is not None
        if mask is None:
            mask = self.masks_of(next(iter(tensors), ""))
        self.masks: list[Array | None] = list(mask) if isinstance(mask, list | tuple) else [mask]
        self.mask = next(iter(self.masks), None)  # of the first input
        self.output_masks = [self.mask] if layer.KEEPS_MASK else []

    def masks_of(self, argument: str) -> list[Array | None]:
        return [x.mask for x in tensors_in(self.tensors.get(argument))]

    @property
    def dtype(self) -> DType:
        """The dtype to compute in. The caller's policy comes before the file's."""
        if policy := current_policy():
            return as_dtype(policy.compute_dtype)
        return self.layer.site.dtype if self.outer.dtype is None else self.outer.dtype

    def stored(
        self, name: str, shape: Sequence[int] | None = None, dtype: DType | None = None
    ) -> Array | Packed:
        """Read a weight, cast and then quantized. It is still bits if it was packed."""
        saved, dtype = self.layer.arrays[name], self.dtype if dtype is None else dtype
        if shape is not None and tuple(shape) != saved.shape:
            raise ShapeError(
                f"The file's {name} has the shape {saved.shape}, but these inputs and the layer's "
                f"config call for {tuple(shape)}."
            )
        quantizer = self.layer.site.quantizers.get(role(name))

        def getter(next_getter: Function, value: PyTree, context: GetterContext) -> PyTree:
            value = _cast(next_getter(value), dtype)
            return read_parameter(quantizer, value, context) if quantizer else value

        if name in self.layer.frozen:
            value: Array = _cast(get_state(name, saved.shape, saved.dtype, lambda *_: saved), dtype)
            return quantize(quantizer, value) if quantizer else value
        with PARAMETER_GETTERS.push(getter):
            return get_parameter(name, saved.shape, saved.dtype, lambda *_: saved)

    def weight(
        self, name: str, shape: Sequence[int] | None = None, dtype: DType | None = None
    ) -> Array:
        """Read a weight as an array."""
        return decoded(self.stored(name, shape, dtype))

    def compute(self, args: PyTree, kwargs: PyTree) -> PyTree:
        layer = self.layer
        if self.outer.types is not None:  # there is no data, but indices may be made on the host
            for x in tree.leaves((args, kwargs)):
                if isinstance(x, Array) and max(x.shape, default=0) > MAX_AXIS:
                    raise ShapeError(f"{x.shape} has an axis past the limit of {MAX_AXIS:,}.")
        if layer.CASTS_INPUTS:
            args, kwargs = _cast((args, kwargs), self.dtype)
        outputs = layer.call(self, *args, **kwargs)
        if penalty := layer.site.regularizers.get("activity"):
            is_total = (3, 0) <= layer.site.version < (3, 14)  # and not the mean over the batch
            for y in tree.leaves(outputs):
                self.outer.penalties.append(penalty(y) / (1 if is_total else len(y)))
        if self.outer.types is not None:
            self.outer.types.setdefault(layer.site.path, [y.shape for y in tree.leaves(outputs)])
        return outputs


def _cast(values: PyTree, dtype: DType) -> PyTree:
    return _policy(dtype).cast_to_compute(values) if is_float(dtype) else values


@functools.cache
def _policy(dtype: DType) -> Policy:
    return Policy(dtype, dtype, dtype)


class _Running(Module):
    AUTO_REPR = False

    def __init__(self, name: str, run: Run) -> None:
        super().__init__(name)
        self.run = run

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.run.compute(args, kwargs)


@functools.lru_cache(maxsize=1024)
def _module_class(kind: str) -> type[_Running]:
    """Summaries and errors name a module's class, so it is called after the layer's."""
    return type(re.sub(r"\W", "_", kind), (_Running,), {"__module__": __name__})
