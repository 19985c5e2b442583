"""Protocols say "any module" or "any module that can be called", to annotations and `isinstance`.

`Module` itself has no `__call__`, since each layer gives that a signature of its own.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from refnn.core.array import Array


@runtime_checkable
class ModuleProtocol(Protocol):
    """What every `Module` has. Only another protocol may derive from it, else TypeError."""

    name: str
    module_name: str

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if Protocol not in cls.__bases__:
            raise TypeError(
                f"{cls.__name__} derives from a module protocol, which has no behaviour to "
                "inherit. Derive from `Module`, or add `Protocol` to its bases to make it one."
            )

    @abstractmethod
    def params_dict(self) -> Mapping[str, Array]:
        """The module's parameters, by full name."""

    @abstractmethod
    def state_dict(self) -> Mapping[str, Array]:
        """The module's state, by full name."""


@runtime_checkable
class SupportsCall(ModuleProtocol, Protocol):
    """A module that has a `__call__`.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     isinstance(hk.Linear(1), SupportsCall), isinstance(hk.Module(), SupportsCall)
    (True, False)
    """

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module."""
