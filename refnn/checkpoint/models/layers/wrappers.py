"""Layers that run another in two directions, or on every step of a sequence."""

from collections.abc import Callable, Sequence
from typing import Literal

from refnn import numpy as jnp
from refnn import tree
from refnn.checkpoint.importers.keras_weights import Config
from refnn.checkpoint.models.layer import Layer, Run, Tensor, tensors_in, values_of
from refnn.checkpoint.models.layers.operations import Call
from refnn.checkpoint.models.layers.recurrent import Recurrent, operands
from refnn.core.array import Array
from refnn.core.typing import PyTree

_MERGES: dict[str | None, Callable[[Array, Array], list[Array]]] = {
    "concat": lambda a, b: [jnp.concatenate([a, b], -1)],
    "sum": lambda a, b: [a + b],
    "ave": lambda a, b: [(a + b) / 2],
    "mul": lambda a, b: [a * b],
    None: lambda a, b: [a, b],
}


class Bidirectional(Layer, kinds="Bidirectional"):
    forward_layer: Layer
    backward_layer: Layer
    merge_mode: Literal["concat", "sum", "ave", "mul", None] = "concat"

    @classmethod
    def respelled(cls, options: Config) -> Config:
        """Unless it is stated, the backward layer is a reversed copy of the forward one."""
        others = dict(options)
        forward = others.pop("layer")
        reverse = {"go_backwards": not forward["config"].get("go_backwards")}
        backward = others.pop("backward_layer", None)
        backward = backward or {**forward, "config": forward["config"] | reverse}
        return {**others, "forward_layer": forward, "backward_layer": backward}

    def __post_init__(self) -> None:
        for layer in self.parts():
            if not isinstance(layer, Recurrent):
                raise ValueError(f"a {layer.site.kind} has no direction")
            layer.zero_output_for_mask = layer.return_sequences
            self._sequences, self._time = layer.return_sequences, 0 if layer.time_major else 1

    def parts(self) -> Sequence[Layer]:
        return self.forward_layer, self.backward_layer

    def call(
        self, run: Run, sequences: PyTree, initial_state: PyTree = None, constants: None = None
    ) -> PyTree:
        x, given, mask = operands(run, sequences, initial_state, constants)
        half = len(given) // 2
        (ahead, *states), (behind, *more) = (
            tree.leaves(values_of(layer(run.outer, x, own, mask=mask)))
            for layer, own in zip(self.parts(), (given[:half], given[half:]))
        )
        behind = jnp.flip(behind, self._time) if self._sequences else behind
        merged = _MERGES[self.merge_mode](ahead, behind)
        if self._sequences and self.site.version < (3, 16):
            run.output_masks = [run.mask] * len(merged)
        outputs = [*merged, *states, *more]
        return outputs if len(outputs) > 1 else outputs[0]


def _may_mix_rows(layer: Layer, training: bool) -> bool:
    names_the_batch = any(a == 0 or a < -1 for a in tree.leaves(getattr(layer, "axis", None)))
    has_statistics = training and "moving_mean" in layer.arrays
    return names_the_batch or has_statistics or isinstance(layer, Call)


class TimeDistributed(Layer, kinds="TimeDistributed"):
    layer: Layer

    CASTS_INPUTS = False

    def parts(self) -> Sequence[Layer]:
        return [self.layer]

    def call(self, run: Run, inputs: PyTree) -> PyTree:
        leaves, structure = tree.flatten(inputs)
        batch, steps = leaves[0].shape[:2]

        def inner(chosen: slice) -> PyTree:
            """Run the layer with the `chosen` steps as part of the batch."""

            def folded(x: Array) -> Array:
                return x[:, chosen].reshape(-1, *x.shape[2:])

            pairs = tree.map(folded, [[x, mask] for x, mask in zip(leaves, run.masks)])
            return self.layer(run.outer, structure.unflatten(Tensor(*pair) for pair in pairs))

        def unfolded(y: Array) -> Array:
            return y.reshape(batch, -1, *y.shape[1:])

        # In Keras 3 each step is a batch. That shows only in values, and only if rows meet.
        has_steps = not self.is_keras_2 and run.outer.types is None
        if has_steps and any(_may_mix_rows(layer, run.training) for layer in self.walk()):
            ys = [values_of(inner(slice(i, i + 1))) for i in range(steps)]
            outputs = tree.map(lambda *ys: jnp.stack(ys, 1), *ys)
        else:
            tensors = inner(slice(None))
            outputs = tree.map(unfolded, values_of(tensors))
        if not self.is_keras_2:
            run.output_masks = [run.mask] if self.site.version < (3, 16) else []
        elif (mask := tensors_in(tensors)[0].mask) is not None:
            run.output_masks = [unfolded(mask)]
        elif run.mask is not None:
            run.output_masks = [run.mask.reshape(batch, steps, -1).any(-1)]
        return outputs
