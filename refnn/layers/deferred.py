"""A module can be declared before its arguments are known, and built when it is first used."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from refnn.core.typing import PyTree
from refnn.modules.frame import FRAME, current_frame

T = TypeVar("T")


class Deferred(Generic[T]):
    """Stands in for the module that `factory()` returns.

    Calling it or one of `call_methods`, or reading `target`, builds the module, once. From then on
    its attributes are the module's. The module's path is under the method that made the Deferred.

    >>> import refnn as hk
    >>> with hk.new_context(rng=0):
    ...     encoder = hk.Linear(2)
    ...     decoder = hk.Deferred(lambda: hk.Linear(encoder.input_size))
    ...     decoder(encoder(hk.numpy.ones([8, 5]))).shape
    (8, 5)
    """

    _target: T | None = None

    def __init__(
        self, factory: Callable[[], T], call_methods: Sequence[str] = ("__call__",)
    ) -> None:
        home = current_frame("Deferred")
        self._factory, self._owner, self._method = factory, home.module, home.method
        for name in call_methods:
            if name != "__call__":
                setattr(self, name, functools.partial(self._call, name))

    @property
    def target(self) -> T:
        """The module, which is built now if need be."""
        if self._target is None:
            frame = current_frame("Deferred")._replace(module=self._owner, method=self._method)
            with FRAME.set(frame):
                self._target = self._factory()
        return self._target

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self._call("__call__", *args, **kwargs)

    def _call(self, method: str, /, *args: object, **kwargs: object) -> PyTree:
        function: Any = self.target if method == "__call__" else getattr(self.target, method)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._target is None:
            raise AttributeError(
                f"This Deferred hasn't built its module, so it has no attribute {name!r} yet. "
                f"Call it first, or use `.target.{name}`."
            )
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        if self._target is None:
            super().__setattr__(name, value)
        else:
            setattr(self._target, name, value)

    def __delattr__(self, name: str) -> None:
        if self._target is None:
            super().__delattr__(name)
        else:
            delattr(self._target, name)

    def __repr__(self) -> str:
        return f"Deferred({self.target!r})"

    def __str__(self) -> str:
        return f"Deferred({self.target})"
