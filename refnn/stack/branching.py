"""Layers side by side: `Parallel`, and what is made of it."""

import copy
from collections.abc import Sequence
from functools import partial

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike, PyTree
from refnn.stack import errors, machine
from refnn.stack.base import Layer
from refnn.stack.combinators import Combinator, Fn, Select, Serial
from refnn.stack.routing import Add, Concatenate, unnested


def checked(user: str, layer: object) -> Layer:
    """Return `layer`, or explain to the user of a combinator why it isn't one."""
    if not isinstance(layer, Layer):
        raise errors.not_a_layer(user, layer)
    return layer


class Parallel(Combinator):
    """Give each layer the next span of the inputs, and push all their outputs in order.

    A list stands for a Serial, and None for a layer that passes one value on. Fewer than two
    layers, or one that takes no inputs, raise ValueError.

    >>> Parallel(None, Add())((1, 2, 3))
    (1, 5)
    """

    _refuses_surplus = True

    def __init__(self, *sublayers: PyTree, name: str | None = None) -> None:
        if len(sublayers) < 2:
            raise ValueError(
                f"Parallel takes at least two layers, as separate arguments, not {len(sublayers)}."
            )
        layers = [
            Serial(given) if isinstance(given, list | None) else checked("Parallel", given)
            for given in sublayers
        ]
        for layer in layers:
            if layer.n_in == 0:
                raise ValueError(
                    f"{layer._shown()} takes no inputs, so it can't stand in a Parallel or a "
                    "Branch. Put it in a Serial, where it pushes its outputs on top of the others."
                )
        super().__init__(machine.parallel, layers, name)


def Branch(*layers: PyTree, name: str = "Branch") -> PyTree:
    """Run each layer on the top of the same stack, and push all their outputs in order.

    The layers are those of `Parallel`, except that a single one is returned as it is.

    >>> Branch(Add(), None)((1, 2))
    (3, 1)
    """
    if len(layers) == 1:
        return layers[0]
    parallel = Parallel(*layers)
    copies = Select([i for layer in parallel.sublayers for i in range(layer.n_in)])
    # Trax shows the two steps as sublayers, and the weights of the machine's `branch` nest alike.
    branch = Serial(copies, parallel, name=name, sublayers_to_print=layers)
    branch._machine_rule, branch._operands = machine.branch, parallel.sublayers
    return branch


def Residual(*layers: PyTree, shortcut: PyTree = None) -> Serial:
    """Add the top input, or `shortcut` of it, to the top output of the layers in series.

    >>> Residual(Fn("Square", lambda x: x * x))(3)
    12
    """
    flat = list(unnested(layers))
    return Serial(Branch(shortcut, flat[0] if len(flat) == 1 else Serial(flat)), Add())


def SerialWithSideOutputs(
    layers: Sequence[Layer], n_side_outputs: int | Sequence[int] = 1
) -> Serial:
    """Run layers in series, but move the last outputs of each beneath all that is in use so far.

    `n_side_outputs` says how many: one number for all the layers, or a list with one for each.
    """
    counts = [n_side_outputs] * len(layers) if isinstance(n_side_outputs, int) else n_side_outputs
    steps: list[Layer] = []
    for layer, count in zip(layers, counts, strict=True):
        steps.append(checked("SerialWithSideOutputs", layer))
        if not 0 <= count <= layer.n_out:
            raise ValueError(
                f"{layer._shown()} has n_out={layer.n_out}, so can't set {count} aside."
            )
        kept = layer.n_out - count
        height = machine.serial(*[step._for_machine() for step in steps]).n_out
        order = [*range(kept), *range(layer.n_out, height), *range(kept, layer.n_out)]
        steps.append(Select(order, n_in=height))
    return Serial(steps)


_CONCATENATE = Concatenate()  # Trax shares its default too, and so shows a marker for a second use


def _flip(axis: int, x: ArrayLike) -> Array:
    return jnp.flip(x, axis)


def Bidirectional(forward_layer: Layer, axis: int = 1, merge_layer: Layer = _CONCATENATE) -> Serial:
    """Run a layer along `axis`, and a copy with its own weights the other way. Merge the two."""
    flip = Fn("_FlipAlongTimeAxis", partial(_flip, axis))
    backward = Serial(flip, copy.deepcopy(forward_layer), flip)
    return Serial(Branch(forward_layer, backward), merge_layer)
