"""JAX's transformations, where their arguments or their objects differ from refnn's."""

import functools
import inspect
import logging
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NoReturn, TypeAlias

import numpy as np

import refnn
from refnn.compat.hook import lacks
from refnn.compat.jax import settings
from refnn.compat.jax.arrays import one_row_each
from refnn.compat.jax.devices import device_count, local_devices
from refnn.core.typing import Function, PyTree
from refnn.transforms.arguments import check_function
from refnn.transforms.programs import trace_abstract
from refnn.transforms.static import as_positions, bind_static, static_parameters
from refnn.transforms.trace import Closure

Statics: TypeAlias = tuple[Sequence[int], Sequence[str]]

# In JAX the programs belong to the function, so `jit(f)(x)` in a loop traces only once.
_shared: dict[int, dict[Hashable, list[Function]]] = {}


def jit(
    fun: Function | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: object = None,
    donate_argnames: object = None,
    in_shardings: object = None,
    out_shardings: object = None,
    device: object = None,
    backend: object = None,
    keep_unused: bool = False,
    inline: bool = False,
    compiler_options: object = None,
) -> Function:
    """`refnn.jit`. Only the static arguments bear on a value, and the others are ignored."""
    if fun is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames
        )
    check_function("jit", fun)
    positions, names = static_parameters(fun, static_argnums, static_argnames)
    return PjitFunction(fun, (tuple(positions), tuple(names)))


class PjitFunction:
    """What `jit` returns. Libraries know it by this name."""

    def __init__(self, fun: Function, statics: Statics) -> None:
        functools.update_wrapper(self, fun, updated=())
        # A function that can't be referred to weakly shares nothing.
        self._fun = fun if type(fun).__weakrefoffset__ else functools.partial(fun)
        self._statics, key = statics, id(self._fun)
        if key not in _shared:
            weakref.finalize(self._fun, _shared.pop, key)
        self._jitted = _shared.setdefault(key, {}).setdefault(statics, [])  # of at most one

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if settings.jit_disabled.scope.get():
            return self._fun(*args, **kwargs)
        return (self._jitted or self._make())[0](*args, **kwargs)

    def _make(self) -> list[Function]:
        reference, name = weakref.ref(self._fun), getattr(self, "__name__", "a function")

        def traced(*args: PyTree, **kwargs: PyTree) -> PyTree:
            if settings.log_compiles.value:
                logging.getLogger("jax").warning("Finished a cache miss: compilation of %s", name)
            return reference()(*args, **kwargs)  # type: ignore[misc]

        with suppress(TypeError, ValueError):
            traced.__signature__ = inspect.signature(self._fun)  # type: ignore[attr-defined]
        numbers, names = self._statics
        self._jitted[:] = [refnn.jit(traced, static_argnums=numbers, static_argnames=names)]
        return self._jitted

    def __get__(self, instance: object, owner: object = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return PjitFunction, (self._fun, self._statics)

    def __repr__(self) -> str:
        return f"<PjitFunction of {self._fun!r}>"

    def clear_cache(self) -> None:
        self._jitted.clear()

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> "Lowered":
        return Lowered(self, self._statics, args, kwargs)

    trace = lower

    def eval_shape(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.lower(*args, **kwargs).out_info


def clear_caches() -> None:
    """Forget every compiled program."""
    for variants in list(_shared.values()):
        for jitted in variants.values():
            jitted.clear()


class Lowered:
    """A jitted function with its static arguments fixed. It compiles when it is first called."""

    def __init__(
        self, fun: Function, statics: Statics, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
    ) -> None:
        named = {name: value for name, value in kwargs.items() if name in statics[1]}
        self._fun, dynamic, _ = bind_static(
            functools.partial(fun, **named), tuple(args), statics[0]
        )
        others = {name: value for name, value in kwargs.items() if name not in named}
        self.out_info = refnn.eval_shape(self._fun, *dynamic, **others)

    def lower(self) -> "Lowered":
        return self

    def compile(self, compiler_options: object = None) -> "Lowered":
        return self

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._fun(*args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(lacks(f"{name}, of a lowered or compiled function"))


def api_boundary(fun: Function, **_: object) -> Function:
    """Wrap a transformed function. Libraries tell one by this name among its globals."""
    return functools.wraps(fun)(lambda *args, **kwargs: fun(*args, **kwargs))


def marking(transformation: Function) -> Function:
    """Have a transformation mark the functions that it returns with `api_boundary`."""
    return functools.wraps(transformation)(lambda *a, **k: api_boundary(transformation(*a, **k)))


def pmap(fun: Function, axis_name: Hashable = None, **options: PyTree) -> Function:
    """`refnn.pmap`, which needs a device for each row, and labels its results with them."""
    name, chosen = object() if axis_name is None else axis_name, options.get("devices")
    check_function("pmap", fun)

    @functools.wraps(fun, updated=())
    def replica(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if (rows := refnn.lax.axis_size(name)) > (count := device_count(options.get("backend"))):
            raise ValueError(
                f"pmap of {rows} rows needs {rows} devices, but there are {count}. Start with "
                f"`refnn run --devices {rows}`."
            )
        if chosen is not None and len(chosen) < rows:
            raise ValueError(f"pmap of {rows} rows was given only {len(chosen)} devices.")
        return fun(*args, **kwargs)

    mapped = refnn.pmap(replica, name, **options)

    def labelled(y: refnn.Array) -> PyTree:
        rows = list(local_devices() if chosen is None else chosen)[: len(y)]
        return one_row_each(y, rows) if len(rows) == len(y) else y

    @functools.wraps(fun, updated=())
    def run(*args: PyTree, **kwargs: PyTree) -> PyTree:
        results = mapped(*args, **kwargs)
        return refnn.tree.map(labelled, results) if options.get("out_axes", 0) == 0 else results

    statics = as_positions(options.get("static_broadcasted_argnums")), ()
    vars(run).update(lower=lambda *args, **kwargs: Lowered(run, statics, args, kwargs))
    return run


def checkpoint(
    fun: Function | None = None, *, static_argnames: Sequence[str] = (), **options: PyTree
) -> Function:
    """`refnn.remat`. It recomputes everything, so a policy changes nothing."""
    if fun is None:
        return functools.partial(checkpoint, static_argnames=static_argnames, **options)
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames

    @functools.wraps(fun, updated=())
    def rematerialized(*args: PyTree, **kwargs: PyTree) -> PyTree:
        static = {name: kwargs.pop(name) for name in names if name in kwargs}
        return refnn.remat(functools.partial(fun, **static), **options)(*args, **kwargs)

    return rematerialized if names else refnn.remat(fun, **options)


class ClosedJaxpr:
    """A program that can be printed. It is refnn's own, and so has none of a jaxpr's parts."""

    def __init__(self, closure: Closure) -> None:
        # Libraries compare two functions by this text, so it must tell their constants apart.
        constants = [x if x.traced else np.ravel(x.numpy()).tobytes() for x in closure.captured]
        self._text = f"{closure.program}\nconstants: {sha256(repr(constants).encode()).hexdigest()}"

    @property
    def jaxpr(self) -> "ClosedJaxpr":
        return self

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(lacks(f"jaxprs, and so their {name!r}"))


def make_jaxpr(
    fun: Function, static_argnums: int | Sequence[int] = (), *, return_shape: bool = False
) -> Callable[..., PyTree]:
    """Like `refnn.make_program`."""

    @functools.wraps(fun, updated=())
    def traced(*args: PyTree, **kwargs: PyTree) -> PyTree:
        function, args, _ = bind_static(fun, args, as_positions(static_argnums))
        program = ClosedJaxpr(trace_abstract(function, args, kwargs))
        return (program, refnn.eval_shape(function, *args, **kwargs)) if return_shape else program

    return traced
