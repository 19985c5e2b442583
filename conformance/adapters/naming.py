"""What the adapters share. They only give an upstream's own objects the names that cases use."""

from importlib.metadata import version
from types import SimpleNamespace
from typing import Any


def renamed(module: Any, /, **names: Any) -> SimpleNamespace:
    """The public names of a module, and these others."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return SimpleNamespace(**public | names)


def picked(module: Any, names: str) -> SimpleNamespace:
    """Only these names of a module, which are separated by spaces."""
    return SimpleNamespace(**{name: getattr(module, name) for name in names.split()})


def installed(*packages: str) -> dict[str, str]:
    """The version of each package."""
    return {package: version(package) for package in packages}
