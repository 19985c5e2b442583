"""The state of a gradient transformation, kept in Variables: one *slot* for each of its leaves.

The transformation sees the weights as a dict from their names to their latent values, so the path
to a leaf is a name for its slot that another process will arrive at too.
"""

from collections.abc import Iterable, Mapping

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.dtypes import accumulator
from refnn.distribute.strategy import DEFAULT
from refnn.distribute.variables import DistributedVariable
from refnn.optim.base import GradientTransformation, apply_updates
from refnn.tree.containers import path_name
from refnn.variables.operands import as_stored
from refnn.variables.trees import to_tree
from refnn.variables.variable import Variable

Saved = Mapping[str, Array | Variable]  # an optimizer's state, by name


class Slots:
    """The state of `transformation` for these weights, mirrored if any of them is.

    `saved` holds values to start from, by name. If they don't fit, ValueError lists every mismatch.
    """

    def __init__(
        self,
        transformation: GradientTransformation,
        weights: Iterable[Variable],
        saved: Saved | None,
    ) -> None:
        self.transformation = transformation
        self.weights = _by_name(weights)
        leaves, structure = tree.flatten(transformation.init(self._params()))
        paths = structure.paths()
        values = {f"state/{path_name(path)}": jnp.asarray(x) for path, x in zip(paths, leaves)}
        if saved is not None:
            check_fit(saved, values)
            values = {name: jnp.asarray(saved[name], x.dtype) for name, x in values.items()}
        mirrored = [w for w in self.weights.values() if isinstance(w, DistributedVariable)]
        strategy = mirrored[0].distribute_strategy if mirrored else DEFAULT
        self.variables = {
            name: strategy.make_variable(initial_value=value, name=name, trainable=False)
            for name, value in values.items()
        }
        self._state = structure.unflatten(self.variables.values())
        # The weight that each slot is for. A count is for none in particular.
        self._owners = [{k.key for k in path if isinstance(k, tree.DictKey)} for path in paths]

    def _params(self) -> dict[str, Array]:
        return {name: weight.stored() for name, weight in self.weights.items()}

    def step(self, gradients: Mapping[Variable, Array]) -> list[tuple[Variable, Array]]:
        """Return the new values of weights and slots, except for the weights without a gradient."""
        params = self._params()
        idle = {name for name, weight in self.weights.items() if weight not in gradients}
        updates, state = self.transformation.update(
            {
                name: jnp.zeros_like(params[name]) if name in idle else gradients[weight]
                for name, weight in self.weights.items()
            },
            to_tree(self._state),
            params,
        )
        params = apply_updates(params, updates)
        leaves = tree.structure(self._state).flatten_up_to(state)
        slots = zip(self.variables.values(), leaves, self._owners)
        return [
            *((w, _constrained(w, params[n])) for n, w in self.weights.items() if n not in idle),
            *((s, jnp.asarray(x, s.dtype)) for s, x, owners in slots if idle.isdisjoint(owners)),
        ]


def _by_name(weights: Iterable[Variable]) -> dict[str, Variable]:
    """Name each weight once, without its views. Of two called "w", the younger is "w_1"."""
    named: dict[str, Variable] = {}
    for weight in sorted({w.innermost for w in weights}, key=lambda w: w.serial):
        name = base = weight.name.removesuffix(":0")
        count = 0
        while name in named:
            count += 1
            name = f"{base}_{count}"
        named[name] = weight
    return named


def _constrained(weight: Variable, value: Array) -> Array:
    if weight.constraint is None:
        return value
    value = as_stored(weight.constraint(value), weight.true_dtype, weight.name)
    if value.shape != weight.shape:
        raise ValueError(
            f"The constraint of {weight.name!r} must keep its shape, {weight.shape}, but returned "
            f"{value.type}."
        )
    return value


def check_fit(saved: Saved, wanted: Saved) -> None:
    """Raise a ValueError that lists every name, shape and dtype in which two states differ."""
    problems = [f"{name} was not saved" for name in wanted if name not in saved]
    for name, value in saved.items():
        if name not in wanted:
            problems.append(f"{name} was saved, but the optimizer has no such state")
        elif not _holds(wanted[name], value):
            problems.append(f"{name} was saved as {_type(value)}, but is {_type(wanted[name])}")
    if problems:
        raise ValueError(
            "The saved state doesn't fit this optimizer. Resume with the same kind of optimizer, "
            "and variables of the same names:\n  " + "\n  ".join(problems)
        )


def _holds(slot: Array | Variable, value: Array | Variable) -> bool:
    """A float32 slot holds a 16-bit float exactly."""
    return slot.shape == value.shape and slot.dtype in (value.dtype, accumulator(value.dtype))


def _type(value: Array | Variable) -> str:
    return f"{value.dtype}{list(value.shape)}"
