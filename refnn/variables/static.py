"""A program is specialized to the Python values that were read while it was traced."""

from typing import Generic, TypeVar, cast

from refnn.core.interpreter import EVALUATE, current
from refnn.variables import guards

T = TypeVar("T")


class Static(Generic[T]):
    """An attribute, such as `trainable`, that makes `jit` trace anew if it has been changed."""

    def __set_name__(self, cls: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: object, cls: type | None = None) -> T:
        if owner is None:
            return cast(T, self)
        if self.name not in vars(owner):
            raise AttributeError(self.name)
        if current().bottom is not EVALUATE:
            guards.assume(vars(owner), self.name)
        return cast(T, vars(owner)[self.name])

    def __set__(self, owner: object, value: T) -> None:
        if self.name in vars(owner):
            guards.change(vars(owner), self.name, value)
        else:
            vars(owner)[self.name] = value
