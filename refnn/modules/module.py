"""A module is a path with methods. Its parameters and state live in the context, under the path."""

from contextlib import AbstractContextManager, ExitStack

from refnn.core.array import Array
from refnn.core.typing import Function, PyTree
from refnn.modules.bundles import Bundles, flatten
from refnn.modules.context import Context
from refnn.modules.errors import name_the_module
from refnn.modules.frame import FRAME, current_frame
from refnn.modules.methods import ModuleMeta
from refnn.modules.naming import child_prefix, is_forced, snake_case
from refnn.modules.printing import format_call


class Module(metaclass=ModuleMeta):
    """The base of every layer. Build and call it inside a context, or it raises ValueError.

    `name` defaults to the class's name in snake case, and gets a number if it is taken.
    `module_name` is the whole path.

    >>> import refnn as hk
    >>> class Scale(hk.Module):
    ...     def __call__(self, x):
    ...         return x * hk.get_parameter("factor", [], init=hk.numpy.ones)
    >>> model = hk.transform(lambda x: Scale()(Scale()(x)))
    >>> list(model.init(None, 3.0))
    ['scale_1', 'scale']
    """

    AUTO_REPR = True  # A subclass sets this to False to print as a plain object.
    _is_protocol = False  # The metaclass is that of protocols too, and asks.

    def __init__(self, name: str | None = None) -> None:
        if name is None:
            name = getattr(self, "name", None) or snake_case(type(self).__name__)
        site = current_frame(type(self).__name__)
        while site.module is self and site.caller is not None:
            site = site.caller
        prefix = "" if site.module is None else child_prefix(site.path, site.method)
        self.module_name: str = site.names.claim(prefix, name)
        self.name: str = self.module_name.rpartition("/")[2]

    def __post_init__(self, name: str | None = None) -> None:
        """Name a module that is a dataclass, after its `name` field if it has one."""
        Module.__init__(self, name)

    def __repr__(self) -> str:
        built_with = vars(self).get("_built_with")
        return format_call(type(self), *built_with) if built_with else object.__repr__(self)

    def params_dict(self) -> dict[str, Array]:
        """The parameters of this module, its children and what they have called, by full name."""
        context = current_frame("params_dict").context
        return _share_of(self.module_name, context, context.collect_params())

    def state_dict(self) -> dict[str, PyTree]:
        """The state of this module, its children and what they have called, by full name."""
        context = current_frame("state_dict").context
        return _share_of(self.module_name, context, context.collect_state())


def _share_of(root: str, context: Context, bundles: Bundles) -> dict[str, PyTree]:
    """The entries under `root`, and those of modules called from there, however indirectly."""
    called: set[str] = set()

    def belongs(path: str) -> bool:
        return path in called or f"{path}/".startswith(f"{root}/")

    while more := {used for user, used in context.calls.copy() if belongs(user)} - called:
        called |= more
    return flatten({path: bundle for path, bundle in bundles.items() if belongs(path)})


def to_module(f: Function) -> type[Module]:
    """Return a module class whose `__call__` is `f`, and whose default name is that of `f`.

    >>> import refnn as hk
    >>> @hk.to_module
    ... def where_am_i():
    ...     return hk.current_name()
    >>> with hk.new_context():
    ...     where_am_i()(), where_am_i(name="here")()
    ('where_am_i', 'here')
    """

    class FunctionModule(Module):
        def __init__(self, name: str | None = None) -> None:
            super().__init__(f.__name__ if name is None else name)

        def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
            return f(*args, **kwargs)

    FunctionModule.__doc__ = f.__doc__
    return FunctionModule


def name_scope(name: str, *, method_name: str = "__call__") -> AbstractContextManager[None]:
    """Run a `with` block as if it were `method_name` of a new module called `name`.

    "a/b" opens two scopes. Raises ValueError if a part is no valid module name, and on a second
    entry, which would number its modules afresh and so silently share their parameters.

    >>> import refnn as hk
    >>> with hk.new_context(), hk.name_scope("encoder/block"):
    ...     hk.Module(name="norm").module_name
    'encoder/block/norm'
    """
    frame = current_frame("name_scope")
    *outer, last = [name] if is_forced(name) else name.split("/")
    if name.startswith("/"):
        raise ValueError(
            f"A name scope can't start with a slash. For a path from the top, use "
            f"`force_name({name[1:]!r})`."
        )
    for part in outer:
        with FRAME.set(frame):
            frame = frame.calling(NameScopeModule(part), method_name)
    with FRAME.set(frame):
        return _NameScope(NameScopeModule(last), method_name)


class NameScopeModule(Module):
    """The module that hooks are shown for a `name_scope`."""


class _NameScope(AbstractContextManager[None]):
    def __init__(self, module: Module, method: str) -> None:
        self._module, self._method = module, method
        self._blocks: ExitStack | None = None

    def __enter__(self) -> None:
        if self._blocks is not None:
            raise ValueError(
                f"The name scope {self._module.module_name!r} can't be entered twice. Call "
                "`name_scope` again for a new one, or with `force_name` for the same path."
            )
        frame = current_frame("name_scope").calling(self._module, self._method)
        self._blocks = ExitStack()
        self._blocks.enter_context(FRAME.set(frame))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._blocks is not None
        self._blocks.close()
        if isinstance(error, Exception):
            name_the_module(error, self._module, self._method)
