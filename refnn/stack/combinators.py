"""A combinator is a layer that runs other layers on the stack.

Serial and Parallel are the two ways to do that. Branch, Residual and the rest are made from them.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from refnn import numpy as jnp
from refnn.stack.base import Fn, Layer
from refnn.stack.calls import check_count, initializing, run, run_sublayer
from refnn.stack.routing import Add, Concatenate, Select, unnested
from refnn.stack.shapes import Stack, as_stack, from_stack, result_signature


class Combinator(Layer):
    """A layer whose `forward` uses `run_sublayer`, and which therefore needs nothing for `init`."""

    def __init__(
        self,
        sublayers: Sequence[Layer],
        n_in: int,
        n_out: int,
        name: str | None = None,
        sublayers_to_print: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(n_in, n_out, name, sublayers_to_print)
        self._sublayers = list(sublayers)

    def init_weights_and_state(self, input_signature: Any) -> None:
        """Initialize each sublayer for the inputs that reach it."""
        with initializing(self):
            result_signature(self.forward, input_signature)

    def _forward_initializes(self) -> bool:
        return type(self).init_weights_and_state is Combinator.init_weights_and_state

    def _lacks_weights(self) -> bool:
        return False


def checked(user: str, layer: Any) -> Layer:
    """Return `layer`, or explain to the user of a combinator why it isn't one."""
    if isinstance(layer, Layer):
        return layer
    repair = "Call a layer's class or function to make one, and wrap a plain function in `Fn`."
    if layer is None:
        repair = "Use [] for a step that does nothing."
    raise ValueError(f"{user} takes layers, but was given {layer!r}. {repair}")


def stack_effect(layers: Iterable[Layer]) -> tuple[int, int]:
    """Return how deep these layers reach into the stack in turn, and how many values they leave."""
    reach = height = 0  # the height is that of what they have reached
    for layer in layers:
        shortage = max(layer.n_in - height, 0)
        reach += shortage
        height += shortage - layer.n_in + layer.n_out
    return reach, height


class Serial(Combinator):
    """Run layers one after another on the stack. Values that none of them reaches pass through.

    Nested lists of layers are flattened, and with no layers it does nothing. Anything else among
    them raises ValueError.

    >>> layer = Serial(Add(), Add())
    >>> layer.n_in, layer.n_out, layer((1, 2, 3, 4))
    (3, 1, (6, 4))
    """

    def __init__(
        self,
        *sublayers: Any,
        name: str | None = None,
        sublayers_to_print: Sequence[Any] | None = None,
    ) -> None:
        given = [] if len(sublayers) == 1 and sublayers[0] is None else unnested(sublayers)
        layers = [checked(name or type(self).__name__, layer) for layer in given]
        n_in, n_out = stack_effect(layers) if layers else (1, 1)
        super().__init__(layers, n_in, n_out, name, sublayers_to_print)

    def forward(self, inputs: Any) -> Any:
        if not self.sublayers:
            return inputs
        stack = as_stack(inputs)
        for index, layer in enumerate(self.sublayers):
            if len(stack) < layer.n_in and isinstance(inputs, tuple | list):
                run(layer, stack, lambda: self.rng)  # to refuse a short tuple, not a bare array
            stack = run_sublayer(self, index, stack)
        return from_stack(stack)

    def _defers_counts(self) -> bool:
        return bool(self.sublayers)  # so that an error names the sublayer that runs short


class Parallel(Combinator):
    """Give each layer the next span of the inputs, and push all their outputs in order.

    A list stands for a Serial, and None for a layer that passes one value on. Fewer than two
    layers, or one that takes no inputs, raise ValueError.

    >>> Parallel(None, Add())((1, 2, 3))
    (1, 5)
    """

    def __init__(self, *sublayers: Any, name: str | None = None) -> None:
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
                    f"{layer.name} takes no inputs, so it can't stand in a Parallel or a Branch. "
                    "Put it in a Serial, where it pushes its outputs on top of the other values."
                )
        n_in, n_out = sum(x.n_in for x in layers), sum(x.n_out for x in layers)
        super().__init__(layers, n_in, n_out, name)

    def forward(self, inputs: Any) -> Any:
        stack = check_count(self, inputs)
        outputs: Stack = ()
        for index, layer in enumerate(self.sublayers):
            outputs += run_sublayer(self, index, stack[: layer.n_in])
            stack = stack[layer.n_in :]
        return from_stack(outputs)


def Branch(*layers: Any, name: str = "Branch") -> Any:
    """Run each layer on the top of the same stack, and push all their outputs in order.

    The layers are those of `Parallel`, except that a single one is returned as it is.

    >>> Branch(Add(), None)((1, 2))
    (3, 1)
    """
    if len(layers) == 1:
        return layers[0]
    parallel = Parallel(*layers)
    copies = Select([i for layer in parallel.sublayers for i in range(layer.n_in)])
    return Serial(copies, parallel, name=name, sublayers_to_print=layers)


def Residual(*layers: Any, shortcut: Any = None) -> Serial:
    """Add the top input, or `shortcut` of it, to the top output of the layers in series.

    >>> Residual(Fn("Square", lambda x: x * x))(3)
    12
    """
    flat = list(unnested(layers))
    return Serial(Branch(shortcut, flat[0] if len(flat) == 1 else Serial(flat)), Add())


def SerialWithSideOutputs(layers: Sequence[Layer], n_side_outputs: Any = 1) -> Serial:
    """Run layers in series, but move the last outputs of each beneath all that is in use so far.

    `n_side_outputs` says how many: one number for all the layers, or a list with one for each.
    """
    counts = [n_side_outputs] * len(layers) if isinstance(n_side_outputs, int) else n_side_outputs
    steps: list[Layer] = []
    for layer, count in zip(layers, counts, strict=True):
        steps.append(checked("SerialWithSideOutputs", layer))
        if not 0 <= count <= layer.n_out:
            raise ValueError(f"{layer.name} has n_out={layer.n_out}, so can't set {count} aside.")
        kept, height = layer.n_out - count, stack_effect(steps)[1]
        order = [*range(kept), *range(layer.n_out, height), *range(kept, layer.n_out)]
        steps.append(Select(order, n_in=height))
    return Serial(steps)


_CONCATENATE = Concatenate()  # Trax shares its default too, and so shows a marker for a second use


def Bidirectional(forward_layer: Layer, axis: int = 1, merge_layer: Layer = _CONCATENATE) -> Serial:
    """Run a layer along `axis`, and a copy with its own weights the other way. Merge the two."""
    flip = Fn("_FlipAlongTimeAxis", lambda x: jnp.flip(x, axis))
    backward = Serial(flip, copy.deepcopy(forward_layer), flip)
    return Serial(Branch(forward_layer, backward), merge_layer)
