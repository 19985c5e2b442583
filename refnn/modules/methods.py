"""Calling a module's method opens a frame, so that what the method asks for is filed under it.

That is all that sets a module apart from any other object. Its metaclass arranges it, by wrapping
each method when a class is defined and the constructor when it is called.
"""

import abc
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from refnn import config
from refnn.core.typing import Function
from refnn.modules.errors import name_the_module, outside_context, unnamed_module
from refnn.modules.frame import FRAME, Frame, current_frame
from refnn.modules.hook_contexts import MethodContext
from refnn.modules.hooks import METHOD_INTERCEPTORS

F = TypeVar("F", bound=Function)
Keywords = dict[str, object]

if TYPE_CHECKING:
    from refnn.modules.module import Module

    ProtocolMeta = abc.ABCMeta
else:
    ProtocolMeta = type(Protocol)  # An ABCMeta, so that a module may have either kind of base.


def transparent(method: F) -> F:
    """Decorate a method so that it runs in its caller's frame, as a plain function does."""
    vars(method)["refnn_transparent"] = True
    return method


def name_like(method_name: str) -> Callable[[F], F]:
    """Decorate a method so that the modules built in it are named as if in `method_name`.

    It keeps old checkpoints valid when code moves. Each call still numbers its modules afresh, so
    two methods named alike share any child to which both give the same name.
    """

    def mark(method: F) -> F:
        vars(method)["refnn_named_like"] = method_name
        return method

    return mark


class ModuleMeta(ProtocolMeta):
    """Gives a frame to the constructor, `__call__`, properties, and all ordinary methods."""

    def __init__(cls, name: str, bases: tuple[type, ...], members: Keywords, **options: object):
        super().__init__(name, bases, members, **options)
        for key, member in members.items():
            if key.startswith("__") and key != "__call__":
                continue
            if inspect.isfunction(member):
                setattr(cls, key, _framed(member, cls, key))
            elif isinstance(member, property):
                setattr(cls, key, _framed_property(member, cls, key))
        # `dataclass` replaces an inherited `__repr__`, but spares one that the class has itself.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        caller = current_frame(cls.__name__)
        module: Any = cls.__new__(cls, *args, **kwargs)  # type: ignore[arg-type]
        if module.AUTO_REPR and config.current().module_auto_repr:
            object.__setattr__(module, "_built_with", (args, kwargs))
        # Looked up only now, because `dataclass` adds it after the class is made.
        constructor = type(module).__init__
        _run(caller, module, constructor, cls, "__init__", args, kwargs)
        if not hasattr(module, "module_name"):
            raise unnamed_module(module)
        return module

    @property
    def __signature__(cls) -> inspect.Signature:
        """That of the constructor, which `__call__` above would hide."""
        return inspect.signature(MethodType(cls.__init__, cls))  # type: ignore[misc]


def _framed(method: Function, owner: type, name: str) -> Function:
    if getattr(method, "refnn_transparent", False):
        return method

    @functools.wraps(method)
    def call(self: "Module", /, *args: object, **kwargs: object) -> object:
        caller = FRAME.get()
        if caller is None:
            raise outside_context(f"{type(self).__name__}.{name}")
        _note_call(caller, self)
        return _run(caller, self, method, owner, name, args, kwargs)

    return call


def _framed_property(member: property, owner: type, name: str) -> property:
    if member.fget:
        member = member.getter(_framed(member.fget, owner, name))
    if member.fset:
        member = member.setter(_framed(member.fset, owner, name))
    if member.fdel:
        member = member.deleter(_framed(member.fdel, owner, name))
    return member


def _run(
    caller: Frame,
    module: "Module",
    method: Function,
    owner: type,
    name: str,
    args: tuple[object, ...],
    kwargs: Keywords,
) -> object:
    """Run a method in a new frame, through the interceptors."""
    bound: Function = MethodType(method, module)
    if METHOD_INTERCEPTORS:
        bound = METHOD_INTERCEPTORS.around(bound, MethodContext(module, name, bound, owner))
    FRAME.assign(caller.calling(module, getattr(method, "refnn_named_like", name)))
    try:
        return bound(*args, **kwargs)
    except Exception as error:
        name_the_module(error, module, name)
        raise
    finally:
        FRAME.assign(caller)


def _note_call(caller: Frame, module: "Module") -> None:
    """Record that the module running in `caller` uses `module`, if both have names yet."""
    if caller.module is not None:
        user, used = getattr(caller.module, "module_name", ""), getattr(module, "module_name", "")
        if user and used:
            caller.context.calls.add((user, used))
