"""A weight that is only ever read through a 1-bit quantizer needs only one bit to be stored.

Nothing in `params` says which those are, so `pack` traces the model and watches it read them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, is_float
from refnn.core.errors import TracedValueError
from refnn.core.interceptors import Function
from refnn.core.trace import Trace, eval_shape
from refnn.modules.bundles import Bundles
from refnn.modules.errors import OutsideContextError, describe
from refnn.quant.getters import BINARY_READS, BinaryRead
from refnn.quant.packed import Packed, is_packed
from refnn.variables.variable import Variable

Key = tuple[str, str]  # a module's path, and a parameter's name


def pack(apply: Function, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Bundles:
    """Return `params` with the binary weights of `apply(params, *args, **kwargs)` stored as bits.

    The result goes into the same `apply`, and saves and loads like any params. A parameter that
    is also used in full precision stays as it is. Raises ValueError if there is nothing to pack.

    >>> import refnn as hk
    >>> from refnn.quant.layers import QuantLinear
    >>> model = hk.transform(lambda x: QuantLinear(10, kernel_quantizer="ste_sign")(x))
    >>> params = model.init(0, jnp.ones(100))
    >>> packed = pack(model.apply, params, None, jnp.ones(100))
    >>> params["quant_linear"]["w"].nbytes, packed["quant_linear"]["w"]["bits"].nbytes
    (4000, 125)
    """
    if not callable(apply) or not isinstance(params, Mapping):
        raise TypeError(
            "The call is `pack(apply, params, *args, **kwargs)`, with the arguments of `apply`, "
            f"but it got {describe(apply)} and {describe(params)}."
        )
    # In a quantized scope `apply` sees a view's quantized values, so those are what it must get.
    params = unpack(tree.map(lambda x: x.exported() if isinstance(x, Variable) else x, params))
    floats = {
        (path, name): jnp.asarray(x)
        for path, bundle in params.items()
        for name, x in (bundle.items() if isinstance(bundle, Mapping) else ())
        if isinstance(x, Array | np.ndarray) and is_float(x.dtype)
    }

    def run(entries: Mapping[Key, Any]) -> Any:
        result = apply(_replaced(params, entries), *args, **kwargs)
        return [x for x in tree.leaves(result) if isinstance(x, Array)]

    entries = {
        key: packed.entry()
        for key, read in _only_binary(run, floats).items()
        if (packed := _packed(floats[key], read))
    }
    if not entries:
        raise ValueError(
            "The model has no binary weights to pack: no Quant layer or `quantize_parameters` "
            "getter is the only reader of a parameter, with a quantizer of precision 1 that gives "
            'it two values. Pass a Quant layer `kernel_quantizer="ste_sign"`, or use that getter.'
        )
    try:
        eval_shape(run, entries)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            "`apply` can't take its packed params. A packed entry is a dict until it reaches its "
            "quantizer, so cast with a mixed-precision Policy, which knows trees and spares bits."
        ) from error
    return _replaced(params, entries)


def unpack(packed: Any) -> Any:
    """Return the tree `packed` with each packed entry as an array of its quantized values.

    Raises ValueError for an entry that is damaged, or of a newer format.
    """
    return tree.map(
        lambda x: Packed.read(x).unpacked() if is_packed(x) else x, packed, is_leaf=is_packed
    )


def _packed(latent: Array, read: BinaryRead) -> Packed | None:
    """A quantizer that has parameters of its own works only in `apply`, so it packs nothing."""
    try:
        values = read.quantizer(latent.astype(read.value.dtype))
    except (OutsideContextError, TracedValueError):
        return None
    return Packed.of(jnp.asarray(values, latent.dtype), read.transposed)


def _only_binary(run: Function, floats: dict[Key, Array]) -> dict[Key, BinaryRead]:
    """Find the parameters whose every use is a read through one and the same 1-bit quantizer."""
    types = {key: x.type for key, x in floats.items()}
    # A policy casts on the way to the quantizer, which would count as a use. Given each parameter
    # in the dtype that it arrived in, a second trace has no such casts. Lifting shortens names.
    reads, unused = _watch(run, types)
    arrived = {
        key: ArrayType(type.shape, read.value.dtype)
        for read in reads
        for key, type in types.items()
        if "/{}/{}".format(*key).endswith(f"/{read.full_name}")
    }
    if types | arrived != types:
        reads, unused = _watch(run, types | arrived)
    found = {}
    for key, placeholder in unused.items():
        own = [read for read in reads if read.value is placeholder]
        if own and all(read.quantizer == own[0].quantizer for read in own):
            found[key] = own[0]
    return found


def _watch(run: Function, types: dict[Key, ArrayType]) -> tuple[list[BinaryRead], dict[Key, Array]]:
    """Trace the model. Return its binary reads, and the parameters that nothing else uses."""
    placeholders: dict[Key, Array] = {}
    reads: list[BinaryRead] = []

    def traced(*arrays: Array) -> Any:
        placeholders.update(zip(types, arrays, strict=True))
        return run(placeholders)

    with BINARY_READS.set(reads):
        program = Trace().run(traced, types.values()).program
    used = {*program.outputs, *(i for equation in program.equations for i in equation.inputs)}
    return reads, {key: x for key, x in placeholders.items() if x.buffer not in used}


def _replaced(params: Mapping[str, Any], entries: Mapping[Key, Any]) -> Bundles:
    result = dict(params)
    for (path, name), value in entries.items():
        result[path] = {**result[path], name: value}
    return result
