"""An operation is all that an interpreter needs to know about one kind of computation.

It takes arrays by position and static parameters by keyword, and has rules:

infer(*types, **params)
    The type of the result, or a list of them. It raises if the arguments don't fit.
vjp(cotangents, results, args, needed, **params)
    A cotangent for each argument, given one for each result. None stands for zero. The rule is
    written in operations, so it can be differentiated in its turn.
batch(mapped, *args, **params)
    The result for many rows at once. `mapped` says which arguments have a leading axis of rows.
    An operation with several results returns them, and a flag for each.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from refnn import backends
from refnn.backends.interface import Backend, Buffer, Kernel
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import EVALUATE, Params, current, interpreter
from refnn.core.placement import current_backend

Cotangents = Sequence[Array | None]
Rule = Callable[..., Any]

_type_of = operator.attrgetter("type")


class Operation:
    """Runs as a kernel where the backend has one, and otherwise as its `definition`."""

    def __init__(
        self,
        name: str,
        infer: Rule,
        vjp: Callable[..., Cotangents] | None = None,
        batch: Rule | None = None,
        definition: Rule | None = None,
    ) -> None:
        self.name = name
        self.infer = infer
        self.vjp = vjp
        self.batch = batch
        self.definition = definition

    def __call__(self, *args: Array, **params: Any) -> Array:
        """Return the first result, which for most operations is the only one."""
        return current().apply(self, args, params)[0]

    def results(self, *args: Array, **params: Any) -> Sequence[Array]:
        """Return all the results."""
        return current().apply(self, args, params)

    def result_types(self, args: Sequence[Array], params: Params) -> Sequence[ArrayType]:
        types = self.infer(*map(_type_of, args), **params)
        return (types,) if type(types) is ArrayType else types

    def kernel(self, backend: Backend) -> Kernel | None:
        return None

    def expand(self, args: Sequence[Array], params: Params) -> Sequence[Array]:
        """Run the definition under the interpreter in force."""
        assert self.definition, f"{self} has neither a kernel nor a definition"
        results = self.definition(*args, **params)
        return (results,) if isinstance(results, Array) else results

    def evaluate(self, args: Sequence[Array], params: Params) -> Sequence[Array]:
        """Compute the results now, on the backend in force."""
        types = self.infer(*map(_type_of, args), **params)
        backend = current_backend()
        if kernel := self.kernel(backend):
            buffers = [x.buffer if x.home is backend else x.buffer_on(backend) for x in args]
            results = kernel(*buffers, **params)
            if type(types) is ArrayType:  # nearly every eager operation ends here
                return (Array(types, backend, results),)
            buffers = [results] if len(types) == 1 else results
        else:
            with interpreter.set(EVALUATE):
                buffers = [x.buffer_on(backend) for x in self.expand(args, params)]
            types = self.result_types(args, params)
        return [Array(t, backend, buffer) for t, buffer in zip(types, buffers, strict=True)]

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"


class Primitive(Operation):
    """An operation that isn't made of others. Its meaning is the reference backend's kernel."""

    def __init__(
        self,
        name: str,
        infer: Rule,
        vjp: Callable[..., Cotangents] | None = None,
        batch: Rule | None = None,
    ) -> None:
        @functools.lru_cache(maxsize=512)
        def checked(*types: ArrayType, **params: Any) -> Any:
            result = infer(*types, **params)
            parts = result if type(result) in (list, tuple) else [result]
            if not all(type(part) is ArrayType for part in parts):
                raise TypeError(
                    f"The `infer` of {name} returned {result!r}, not a type. Make one from an "
                    "argument's, as in `x.with_shape(shape)`."
                )
            return result

        super().__init__(name, checked, vjp, batch)

    def kernel(self, backend: Backend) -> Kernel:
        return backend.kernel(self.name) or functools.partial(self._through_host, backend)

    def _through_host(self, backend: Backend, /, *buffers: Buffer, **params: Any) -> Any:
        reference = backends.get("reference")
        kernel = reference.kernel(self.name)
        if kernel is None:
            raise NotImplementedError(f"Neither {backend} nor the reference has a {self.name!r}.")
        result = kernel(*map(backend.to_host, buffers), **params)
        return backend.from_host(reference.to_host(result))


def each(*rules: Rule | None) -> Callable[..., Cotangents]:
    """Make a `vjp` from one `rule(g, result, *args, **params)` for each argument.

    An argument with None for its rule, or with no rule, gets no gradient.
    """

    def vjp(
        cotangents: Cotangents,
        results: Sequence[Array],
        args: Sequence[Array],
        needed: Sequence[bool],
        **params: Any,
    ) -> Cotangents:
        g, result = cotangents[0], results[0]
        return [
            rule(g, result, *args, **params) if rule and need else None
            for rule, need in zip(rules, needed, strict=False)
        ]

    return vjp
