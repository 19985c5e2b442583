"""A policy names three dtypes: to store parameters in, to compute in, and to return.

It may also name formats, to which the operands of products are rounded. It is only a value, with
a cast for each. `module_policies` puts it to work on modules.
"""

import dataclasses
from typing import Any, Protocol, runtime_checkable

import numpy as np

from refnn import tree
from refnn.backends.dtypes import FLOAT8
from refnn.core.array import Array, Mutable
from refnn.core.dtypes import exact_dtype, is_float
from refnn.core.typing import DTypeLike, PyTree
from refnn.formats.format import Element, Format, check_choice, check_count
from refnn.formats.named import get, parse
from refnn.formats.protocol import Quantize, check_quantizer

# Each dtype, and what else it may be called. A policy prints with the first of those.
_SPELLINGS = {
    "float16": ("f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("full", "f32"),
    "float64": ("f64",),
}
_FLOATS = {*_SPELLINGS, *FLOAT8}
_ROLES = {"params": "p", "compute": "c", "output": "o", "p": "p", "c": "c", "o": "o"}
_DTYPES = ("param_dtype", "compute_dtype", "output_dtype")
_FORMATS = ("weights", "activations", "gradients")
_OPTIONS = (*_FORMATS, "scaling", "history")


@runtime_checkable
class Casts(Protocol):
    """What a module needs of a policy. JMP's has it too."""

    @property
    def param_dtype(self) -> DTypeLike: ...
    @property
    def compute_dtype(self) -> DTypeLike: ...
    @property
    def output_dtype(self) -> DTypeLike: ...
    def cast_to_compute(self, x: PyTree) -> PyTree: ...
    def cast_to_output(self, x: PyTree) -> PyTree: ...


@dataclasses.dataclass(frozen=True, repr=False)
class Policy:
    """Three float dtypes, or their names. Any other dtype raises ValueError.

    A cast takes a tree and converts its float arrays, reading any that is a Variable. Integer
    arrays, Python and NumPy scalars, and all other leaves pass through.

    >>> policy = Policy("float32", "float16", "float32")
    >>> policy.cast_to_compute([np.ones(1), np.arange(1), 0.5])
    [array([1.], dtype=float16), array([0]), 0.5]

    `weights`, `activations` and `gradients` are formats, or their names, to which the operands and
    the cotangent of each product and convolution are rounded. The first two may be any quantizer.
    A format of up to 8 bits that has no scale is given one for the whole array, by `scaling`:
    "current" takes it from the array, "delayed" from the last `history` calls, and "none" has none.
    """

    param_dtype: DTypeLike
    compute_dtype: DTypeLike
    output_dtype: DTypeLike
    _: dataclasses.KW_ONLY
    weights: Quantize | str | None = None
    activations: Quantize | str | None = None
    gradients: Format | str | None = None
    scaling: str = "current"
    history: int = 16

    def __post_init__(self) -> None:
        for field in _DTYPES:
            dtype = exact_dtype(getattr(self, field))  # so that equal policies compare equal
            if not is_float(dtype):
                raise ValueError(f"The {field} of a policy must be a float dtype, not {dtype}.")
            if dtype.itemsize == 1:
                raise ValueError(
                    f"{dtype} is too narrow for the {field} of a policy. Round the products to it "
                    f'instead: `weights="{dtype}", activations="{dtype}"`.'
                )
            object.__setattr__(self, field, dtype)
        for role in _FORMATS:
            given = getattr(self, role)
            if isinstance(given, str) or (role == "gradients" and given is not None):
                given = parse(given) if isinstance(given, str) else get(given)
                object.__setattr__(self, role, given)
            check_quantizer(given)
        check_choice("scaling", self.scaling, ("current", "delayed", "none"))
        check_count("history", self.history, 1, 2**16)
        if self.scaling == "delayed" and not any(map(self.scales, _FORMATS)):
            raise ValueError(
                "Delayed scaling is for formats of up to 8 bits with no scales of their own, such "
                'as weights="float8_e4m3fn", and this policy has none.'
            )

    @property
    def has_formats(self) -> bool:
        """Whether this policy rounds any of a product's arrays."""
        return not (self.weights is self.activations is self.gradients is None)

    def scales(self, role: str) -> bool:
        """Say whether `scaling` applies to the "weights", "activations" or "gradients"."""
        format = getattr(self, role)
        return self.scaling != "none" and isinstance(format, Element) and format.precision <= 8

    def cast_to_param(self, x: PyTree) -> PyTree:
        """Return the tree `x` with its float arrays in `param_dtype`."""
        return _cast(x, self.param_dtype)

    def cast_to_compute(self, x: PyTree) -> PyTree:
        """Return the tree `x` with its float arrays in `compute_dtype`."""
        return _cast(x, self.compute_dtype)

    def cast_to_output(self, x: PyTree) -> PyTree:
        """Return the tree `x` with its float arrays in `output_dtype`."""
        return _cast(x, self.output_dtype)

    def with_output_dtype(self, output_dtype: DTypeLike) -> "Policy":
        """Return a policy like this one, but for its `output_dtype`."""
        return dataclasses.replace(self, output_dtype=output_dtype)

    def __str__(self) -> str:
        p, c, o = (_SPELLINGS[getattr(self, field).name][0] for field in _DTYPES)
        return ",".join([f"p={p},c={c},o={o}", *(f"{k}={v}" for k, v in self._options().items())])

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in _DTYPES} | self._options()
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def _options(self) -> dict[str, object]:
        values = {name: getattr(self, name) for name in _OPTIONS}
        return {name: x for name, x in values.items() if x != getattr(Policy, name)}


def parse_policy(policy_name: str) -> Policy:
    """Return the policy that a text such as "params=float32,compute=bfloat16" describes.

    The keys are `params`, `compute` and `output`, or their initials. Each one left out follows the
    one before it, starting from float32, and a dtype alone serves for all three. A dtype is float16
    (f16, half), bfloat16 (bf16), float32 (f32, full) or float64 (f64). The other keys are
    `weights`, `activations`, `gradients`, `scaling` and `history`. Anything else raises ValueError.

    >>> print(parse_policy("c=half"))
    p=full,c=f16,o=f16
    """
    if not isinstance(policy_name, str):
        raise TypeError(f'parse_policy takes a text, such as "c=bf16", not {policy_name!r}.')
    named = {}
    options: dict[str, Any] = {}
    for part in _parts(policy_name if "=" in policy_name else f"p={policy_name}"):
        key, _, spelling = part.partition("=")
        if key in _OPTIONS:
            options[key] = int(spelling) if spelling.isdecimal() else spelling
            continue
        if key not in _ROLES:
            raise ValueError(
                f"The policy {policy_name!r} has the unknown key {key!r}. Write it with no spaces, "
                'as in "params=float32,compute=bfloat16,output=float32" or "p=f32,c=bf16".'
            )
        named[_ROLES[key]] = _dtype_spelled(spelling)
    params = named.get("p", "float32")
    compute = named.get("c", params)
    return Policy(params, compute, named.get("o", compute), **options)


def _parts(text: str) -> list[str]:
    """Split at the commas, except those inside a format's brackets."""
    parts: list[str] = []
    for piece in text.split(","):
        inside = parts and parts[-1].count("(") > parts[-1].count(")")
        parts.append(f"{parts.pop()},{piece}" if inside else piece)
    return parts


def _dtype_spelled(spelling: str) -> str:
    if spelling in FLOAT8:
        return spelling  # for `Policy` to say where it belongs
    for name, others in _SPELLINGS.items():
        if spelling == name or spelling in others:
            return name
    known = "; ".join(", ".join([name, *others]) for name, others in _SPELLINGS.items())
    raise ValueError(f"A policy can't have the dtype {spelling!r}. The dtypes are {known}.")


def _cast(values: PyTree, dtype: DTypeLike) -> PyTree:
    def cast(leaf: PyTree) -> PyTree:
        array = leaf.value() if isinstance(leaf, Mutable) else leaf
        floats = isinstance(array, Array | np.ndarray) and array.dtype.name in _FLOATS
        return array.astype(dtype) if floats else leaf

    return tree.map(cast, values)
