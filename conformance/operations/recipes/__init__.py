"""A recipe lists the calls that an operation is tried on. This package is the table of them.

A gradient that takes `(g, *args, *results)` needs no entry: it is tried wherever its operation is.
"""

from refnn.conformance.operations.recipes import composites, primitives, windows

_TABLE = primitives.TABLE | windows.TABLE | composites.TABLE

RECIPES = {name: recipe for names, recipe in _TABLE.items() for name in names.split()}


def source(name: str) -> str:
    """Name the operation whose recipe this one is tried on.

    >>> source("relu_grad"), source("conv_input_grad")
    ('relu', 'conv_input_grad')
    """
    return name if name in RECIPES else name.removesuffix("_grad")
