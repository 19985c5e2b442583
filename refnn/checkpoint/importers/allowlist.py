"""The globals that a checkpoint's pickle may name, and the plain value that each call stands for.

A meaning gets the Call with its parts already made into values. Any other global is refused.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.checkpoint.importers.arrays import as_value, laid_out, stored_dtype
from refnn.checkpoint.importers.pickles import Call, parse
from refnn.checkpoint.importers.sources import Source, corrupt, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.core.array import ShapeDtypeStruct
from refnn.core.dtypes import NAMES, DType, as_dtype
from refnn.optim import base, moments, transformations

# Globals that have moved between releases, or come in families, get one name here.
_ALIASES = {
    r"numpy\._?core\.(?:multiarray|numeric)\.(\w+)": r"numpy.\1",
    r"__builtin__\.(\w+)": r"builtins.\1",
    r"(?:jax\.numpy|ml_dtypes)\.(b?float\d+|u?int\d+|bool_?)": r"numpy.\1",
    r"numpy\.bool_": "numpy.bool",
    r"optax\.[\w.]+\.(\w+State|MaskedNode|WeightDecaySchedule)": r"optax state \1",
    r"jax\._src\.(?:random\.)?prng\.(PRNGKeyArray|PRNGImpl)(?:Impl)?": r"jax.\1",
    r"jax\._src\.[\w.]+\._?(?:threefry|rbg|unsafe_rbg)_(?:seed|split|random_bits|fold_in)": (
        "jax.PRNGImpl"
    ),
}
_SCALAR_TYPES = {f"numpy.{name}": name for name in NAMES}
_OPTAX_STATES = {
    f"optax state {name}": value
    for module in (base, moments, transformations)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, tuple)
}


def unpickle(source: Source) -> Any:
    """Return what a pickle holds, in plain containers and Arrays."""
    made: dict[int, Any] = {}

    def make(node: Any) -> Any:
        if not isinstance(node, tuple | Call):
            return node
        if id(node) not in made:
            if isinstance(node, tuple):
                made[id(node)] = tuple(map(make, node))
            elif node.args is None:
                scalar = _SCALAR_TYPES.get(node.name)
                made[id(node)] = as_dtype(scalar) if scalar else node.name
            else:
                args, items = tuple(map(make, node.args)), list(map(make, node.items))
                call = Call(node.name, args, make(node.state), items)
                made[id(node)] = _meaning(node.name)(call, *args)
        return made[id(node)]

    return make(parse(source, _known))


def _known(spelled: str) -> str:
    name = spelled[:200]
    for pattern, replacement in _ALIASES.items():
        if match := re.fullmatch(pattern, name):
            name = match.expand(replacement)
    if not (name in _ALLOWED or name in _SCALAR_TYPES or name.startswith("optax state ")):
        raise Unreadable(
            f"is a pickle that names {quoted(spelled)}, which is refused: nothing in a file is "
            "ever run. If you trust it, load it where it was made, and save only its arrays."
        )
    return name


def _meaning(name: str) -> Callable[..., Any]:
    return _optax_state if name.startswith("optax") else _ALLOWED.get(name, _only_named)


def _only_named(call: Call, *_: Any) -> None:
    raise corrupt(f"it calls {call.name}, which a checkpoint only names")


def _dict(call: Call, contents: Any = ()) -> dict[Any, Any]:
    pairs = list(contents.items() if isinstance(contents, dict) else contents)
    pairs += zip(call.items[::2], call.items[1::2], strict=True)
    return {_key(key): value for key, value in pairs}


def _key(key: Any) -> Any:
    """Allow only the keys that are quick to hash and to compare."""
    for part in key if isinstance(key, tuple) and len(key) <= 16 else [key]:
        small = isinstance(part, int) and part.bit_length() <= 64
        if not (small or part is None or isinstance(part, str | bytes | float)):
            raise Unreadable(f"has {quoted(part)} for a dict's key, where a name is expected.")
    return key


def _haiku_mapping(call: Call, contents: Any = ()) -> dict[Any, Any]:
    return _dict(call, contents if call.state is None else _attributes(call)["_storage"])


def _attributes(call: Call) -> dict[str, Any]:
    """An object's state is its `__dict__`, or a pair of that and its slots."""
    parts = call.state if isinstance(call.state, tuple) else [call.state]
    return {name: value for part in parts for name, value in (part or {}).items()}


def _dtype(call: Call, code: Any, *_: Any) -> DType:
    return code if isinstance(code, np.dtype) else stored_dtype(call.state[1] + code)


def _view(data: Any, dtype: Any, shape: Any, fortran: bool = False) -> Any:
    if not isinstance(dtype, np.dtype):
        raise corrupt("an array has no dtype")
    # Python 2 had no type for bytes but str.
    return laid_out(data.encode("latin1") if isinstance(data, str) else data, dtype, shape, fortran)


def _array(state: Any) -> Any:
    _, shape, dtype, fortran, data = state
    return as_value(_view(data, dtype, shape, fortran))


def _buffer(_: Call, data: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    array = _view(data, dtype, shape, order == "F")
    return as_value(array if axes is None else array.transpose(axes))


def _shape_dtype(call: Call) -> ShapeDtypeStruct:
    attributes = _attributes(call)
    return ShapeDtypeStruct(attributes["shape"], attributes["dtype"])


def _optax_state(call: Call, *values: Any) -> tuple[Any, ...]:
    """A pickle has no names for the fields, so those that `refnn.optim` lacks are plain tuples."""
    ours: Any = _OPTAX_STATES.get(call.name)
    state: tuple[Any, ...] = ours(*values) if ours and len(ours._fields) == len(values) else values
    return state


_ALLOWED: dict[str, Callable[..., Any]] = {
    "builtins.dict": _dict,
    "collections.OrderedDict": _dict,
    "collections.defaultdict": lambda call, factory=None: _dict(call),
    **dict.fromkeys(
        ["builtins.list", "builtins.set", "builtins.frozenset"],
        lambda call, contents=(): list.copy(contents or []) + call.items,
    ),
    "builtins.bytes": lambda call: b"",
    "_codecs.encode": lambda call, text, encoding: text.encode("latin1"),
    "numpy.ndarray": _only_named,
    "numpy.dtype": _dtype,
    "numpy._reconstruct": lambda call, *_: _array(call.state),
    "numpy._frombuffer": _buffer,
    "numpy.scalar": lambda call, dtype, data: as_value(_view(data, dtype, ())),
    **dict.fromkeys(
        ["jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array"],
        lambda call, function, args, state, abstract: _array(state),
    ),
    "jax.PRNGKeyArray": lambda call: _attributes(call)["_base_array"],
    "jax.PRNGImpl": lambda *_: None,
    "haiku._src.data_structures.FlatMapping": _haiku_mapping,
    "haiku._src.data_structures.frozendict": _haiku_mapping,
    "trax.shapes.ShapeDtype": _shape_dtype,
    "trax.supervised.history.History": _attributes,
}
