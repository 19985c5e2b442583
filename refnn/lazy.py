"""A package exports what its files list. Those that few programs use load when first asked for."""

from importlib import import_module
from inspect import ismodule
from typing import Any


def export_files(namespace: dict[str, Any]) -> None:
    """Add to a package's `__all__` that of each file which it has imported, given its globals."""
    names, prefix = namespace.setdefault("__all__", []), f"{namespace['__name__']}."
    for file in filter(ismodule, namespace.values()):
        if file.__name__.startswith(prefix):
            names += getattr(file, "__all__", [])


def on_demand(namespace: dict[str, Any], *files: str, submodules: tuple[str, ...] = ()) -> None:
    """Add the public names of `files`, and `submodules`, to the package whose globals these are."""
    package, listed = namespace["__name__"], namespace.pop("__all__")

    def __getattr__(name: str) -> object:
        if name in files + submodules:
            return import_module(f"{package}.{name}")
        # Tools probe every module for names such as `__wrapped__`, which needn't import anything.
        if not name.startswith("_") or name.startswith(("__all", "__array_")):
            modules = [import_module(f"{package}.{file}") for file in files]
            found = {each: getattr(module, each) for module in modules for each in module.__all__}
            namespace.update(found, __all__=sorted({*listed, *found}))
        if name not in namespace:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return namespace[name]

    def __dir__() -> list[str]:
        __getattr__("__all__")
        return sorted({*namespace, *submodules})

    namespace.update(__getattr__=__getattr__, __dir__=__dir__)
