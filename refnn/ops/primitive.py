"""A primitive is an operation that isn't made of others. Its meaning is its reference kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from refnn.backends.interface import Backend, Buffer, Kernel, check_result
from refnn.backends.keys import exact_cache
from refnn.core.array import Array, as_array, from_host
from refnn.core.dtypes import ArrayType, exact_dtype, is_float
from refnn.core.interpreter import Params, current
from refnn.core.operation import Derivative, Derivatives, Flags, Operation, Rule
from refnn.core.placement import current_backend
from refnn.core.typing import ArrayLike

Rules: TypeAlias = Sequence[Rule | None] | Derivative

_NUMPY = np.ndarray, np.generic

BUILT_IN: set[str] = set()  # the names that backends have kernels for. `refnn.ops` fills it.


class Primitive(Operation):
    """A new operation, which works under every transformation and on every backend.

    It is called with arrays by position, and with static, hashable parameters by keyword.

    `infer(*types, **params)` returns the type of the result, or raises if the arguments don't fit.
    A type has `shape` and `dtype`; `x.with_shape(shape)` and `x._replace(dtype=...)` make another.

    `reference(*arrays, **params)` computes it in NumPy, unless the backend has a kernel of this
    `name`. A result of another shape or dtype than `infer` gave raises TypeError.

    `vjp` has a `rule(g, result, *args, **params)` for each argument, which returns that argument's
    cotangent. `jvp` has a `rule(t, result, *args, **params)` for each, which returns what that
    argument's tangent adds to the result's; `linear=True` stands for the rules of an operation
    that is linear in each float argument separately, as a product is. None in place of a rule says
    that the derivative is zero, and `differentiable=False` says so of all. A rule that is left out
    raises NotImplementedError when it is needed.

    `batch(mapped, *args, **params)` computes a whole batch at once, where `mapped` says which
    arguments have a leading batch axis. Without it, `vmap` loops over that axis.

    For several results, `infer` returns a list of types, `reference` a tuple, and `.results(...)`
    all of them. `vjp` and `jvp` are then one function each, as `refnn.core.operation` describes.

    >>> flip = Primitive(
    ...     "flip",
    ...     infer=lambda x: x,
    ...     reference=lambda x: x[::-1],
    ...     vjp=[lambda g, result, x: flip(g)],
    ...     linear=True,
    ... )
    >>> refnn.grad(lambda x: flip(x)[0])(jnp.zeros(3))
    Array([0., 0., 1.], dtype=float32)
    """

    def __init__(
        self,
        name: str,
        infer: Rule,
        reference: Kernel | None = None,
        *,
        vjp: Rules | None = None,
        jvp: Rules | None = None,
        batch: Rule | None = None,
        linear: bool = False,
        differentiable: bool = True,
    ) -> None:
        if reference is not None and name in BUILT_IN:
            raise ValueError(
                f"Backends already have a kernel named {name!r}, which would run in place of "
                "yours. Choose a name that `refnn.ops.catalog()` doesn't have."
            )

        def checked(*types: ArrayType, **params: Any) -> Any:
            result = infer(*types, **params)
            parts = result if type(result) in (list, tuple) else [result]
            if not all(type(part) is ArrayType for part in parts):
                raise TypeError(
                    f"The `infer` of {name} returned {result!r}, not a type. Make one from an "
                    "argument's, as in `x.with_shape(shape)`."
                )
            parts = [part._replace(dtype=exact_dtype(part.dtype)) for part in parts]
            return parts[0] if type(result) is ArrayType else parts

        if isinstance(vjp, Sequence):
            vjp = functools.partial(self._each_cotangent, vjp)
        if isinstance(jvp, Sequence):
            jvp = functools.partial(self._summed_tangents, jvp)
        jvp = self._linear_tangent if linear else jvp
        # No built-in type rule tells 0.0 from -0.0, or (1,) from (1.0,). A user's may.
        cache = exact_cache(512) if BUILT_IN else functools.lru_cache(512, typed=True)
        super().__init__(name, cache(checked), vjp, jvp, batch, differentiable=differentiable)
        self.reference, self.linear = reference, linear

    def __call__(self, *args: ArrayLike, **params: Any) -> Array:
        """Return the first result, which for most operations is the only one."""
        try:
            return current().apply(self, args, params)[0]  # type: ignore[arg-type]
        except AttributeError:  # one is no Array: to look beforehand would slow every operation
            if all(isinstance(x, Array) for x in args):
                raise
        return self.results(*args, **params)[0]

    def results(self, *args: ArrayLike, **params: Any) -> Sequence[Array]:
        """Return all the results. A Python number takes the dtype of a float array beside it."""
        arrays = [x if type(x) is Array else as_array(x) for x in args]
        if numbers := [(i, x) for i, x in enumerate(args) if isinstance(x, int | float)]:
            floats = [x.dtype for x in arrays if is_float(x.dtype) and not x.type.weak]
            for i, x in numbers if floats else ():
                arrays[i] = from_host(x, floats[0])
        return current().apply(self, arrays, params)

    def evaluate(self, args: Sequence[Array], params: Params) -> Sequence[Array]:
        """The usual case of `Operation.evaluate`, without its calls: eager code lives here."""
        backend, types, buffers = current_backend(), [], []
        for x in args:
            types.append(x.type)
            buffers.append(x.buffer if x.home is backend else x.buffer_on(backend))
        promised, kernel = self.infer(*types, **params), backend.kernel(self.name)
        if kernel is None or type(promised) is not ArrayType:
            return super().evaluate(args, params)
        y = kernel(*buffers, **params)
        if not (isinstance(y, _NUMPY) and y.dtype is promised.dtype and y.shape == promised.shape):
            check_result(self.name, backend, y, promised)
        return (Array(promised, backend, y),)

    def kernel(self, backend: Backend) -> Kernel:
        return backend.kernel(self.name) or functools.partial(self._through_host, backend)

    def _through_host(self, backend: Backend, /, *buffers: Buffer, **params: Any) -> Any:
        if self.reference is None:
            raise NotImplementedError(
                f"{backend} has no kernel for {self.name!r}. Give the primitive a `reference`."
            )
        with np.errstate(all="ignore"):
            result = self.reference(*map(backend.to_host, buffers), **params)
        # Copies, since a user's function may return memory that it goes on using.
        if isinstance(result, tuple):
            return tuple(backend.from_host(np.array(part)) for part in result)
        return backend.from_host(np.array(result))

    def _each_cotangent(
        self,
        rules: Sequence[Rule | None],
        cotangents: Derivatives,
        results: Sequence[Array],
        args: Sequence[Array],
        needed: Flags,
        /,
        **params: Any,
    ) -> Derivatives:
        if len(results) > 1 or True in needed[len(rules) :]:
            self._missing("vjp")()
        found: list[Array | None] = [None] * len(rules)
        for i, need in enumerate(needed):
            if need and (rule := rules[i]):
                g = rule(cotangents[0], results[0], *args, **params)
                found[i] = (
                    g if getattr(g, "type", None) == args[i].type else self._like(args[i], g, "vjp")
                )
        return found

    def _summed_tangents(
        self,
        rules: Sequence[Rule | None],
        tangents: Derivatives,
        results: Sequence[Array],
        args: Sequence[Array],
        /,
        **params: Any,
    ) -> Derivatives:
        if len(results) > 1 or any(t is not None for t in tangents[len(rules) :]):
            self._missing("jvp")()
        y, pairs = results[0], zip(rules, tangents, strict=False)
        terms = [rule(t, y, *args, **params) for rule, t in pairs if rule and t is not None]
        return [self._like(y, functools.reduce(operator.add, terms), "jvp") if terms else None]

    def _linear_tangent(
        self,
        tangents: Derivatives,
        results: Sequence[Array],
        args: Sequence[Array],
        /,
        **params: Any,
    ) -> Derivatives:
        moving = [(i, t) for i, t in enumerate(tangents) if t is not None]
        terms = [self.results(*args[:i], t, *args[i + 1 :], **params) for i, t in moving]
        return [functools.reduce(operator.add, parts) for parts in zip(*terms)]

    def _like(self, x: Array, derivative: Array, rule: str) -> Array:
        if (found := getattr(derivative, "type", ()))[:2] != x.type[:2]:
            raise TypeError(
                f"A `{rule}` rule of {self.name} returned {found or derivative} "
                f"for a {x.type}. They must agree: sum over the axes that were broadcast, "
                "and cast with `astype`. For a zero derivative, give None for the rule."
            )
        return derivative

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"
