"""An optimizer object is a gradient transformation that keeps its state, and writes the weights.

A whole step is one collective of the replicas. It is computed once and written to every copy, so
the copies can't drift apart, and a program without replicas takes the same path.
"""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, ValuesView
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.dtypes import accumulator, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, PyTree, Scalar
from refnn.distribute.replicas import collective, peers
from refnn.distribute.strategy import DEFAULT, get_strategy
from refnn.distribute.values import PerReplica, add_up
from refnn.optim.base import GradientTransformation, check_transformation, first_count, next_count
from refnn.optim.bop import bop
from refnn.optim.optimizers import adam, rmsprop, sgd
from refnn.optim.schedules import ScalarOrSchedule
from refnn.optim.slots import Saved, Slots, check_fit
from refnn.variables import GradientTape, IndexedSlices, Variable
from refnn.variables.operands import as_indices
from refnn.variables.static import Static

Gradient: TypeAlias = ArrayLike | IndexedSlices | None  # as a user gives it
Gradients: TypeAlias = Sequence[Array | None]
Loss: TypeAlias = PyTree | Callable[[], PyTree]


class _Call(NamedTuple):
    """One replica's call of `apply_gradients`."""

    optimizer: "Optimizer"
    gradients: Gradients
    variables: Sequence[Variable]


class Optimizer:
    """Applies any gradient transformation to Variables.

    The state is made at the first step, or by `build`, and serves those variables only. The
    transformation sees them as a dict by name, so that is the form of a mask.

    >>> w, optimizer = Variable(1.0, name="w"), Optimizer(sgd(0.25, momentum=0.9))
    >>> optimizer.minimize(lambda: w * w, [w])
    >>> float(w), list(optimizer.state_variables())
    (0.5, ['iterations', 'state/0/trace/w'])

    Checkpoints: save the values of `state_variables()`. To resume, pass them under the same names
    to `restore_later`, whether or not the optimizer is `built`. `check_restore` raises all that
    `restore_later` would and changes nothing, for a caller that restores several things or none.

    Wrappers: `apply_gradients` and `minimize` use only `iterations`, `_gradients` and `_step`. So
    a wrapper has no transformation: it overrides `_step` to call its inner optimizers' `_step`, and
    passes on `built`, `build`, `state_variables` and `restore_later`. The outermost counts steps.
    """

    iterations = Static[Variable]()

    def __init__(self, transformation: GradientTransformation) -> None:
        check_transformation(transformation, "Optimizer")
        self.transformation = transformation
        self.iterations = get_strategy().make_variable(
            initial_value=first_count(), name="iterations", trainable=False
        )
        self._slots: Slots | None = None
        self._saved: dict[str, Variable] | None = None  # what the slots will start from

    def minimize(self, loss: Loss, var_list: PyTree, tape: GradientTape | None = None) -> None:
        """Take one step down the gradient of `loss()`, or of an array that `tape` has recorded.

        `var_list` is a tree of variables, or a function that returns one after `loss` has run.
        """
        if tape is None and not callable(loss):
            raise ValueError(
                "The loss is already computed, so pass the `tape` that recorded it. Or pass a "
                "function of no arguments: `minimize(lambda: loss(x), var_list)`."
            )
        self.apply_gradients(self._gradients(loss, var_list, tape or GradientTape()))

    def _gradients(
        self, loss: Loss, var_list: PyTree, tape: GradientTape
    ) -> list[tuple[Gradient, Variable]]:
        """Return the (gradient, variable) pairs that `minimize` applies."""
        if callable(loss):
            with nullcontext() if tape.recording else tape:
                if not callable(var_list):
                    tape.watch(as_weights(var_list))
                loss = loss()
        variables = as_weights(var_list() if callable(var_list) else var_list)
        return list(zip(tape.gradient(loss, variables), variables))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Gradient, Variable]]) -> None:
        """Take one step, from (gradient, variable) pairs. Replicas' gradients are summed first.

        A gradient is an array of its variable's shape, IndexedSlices, or None to leave the variable
        and its state alone. If all are None, or one doesn't fit, ValueError changes nothing.
        """
        pairs = list(grads_and_vars)
        variables = [_as_weight(variable) for _, variable in pairs]
        gradients = [_as_gradient(gradient, variable) for gradient, variable in pairs]
        collective(self._apply_together, _Call(self, gradients, variables))

    def _apply_together(self, calls: list[_Call]) -> None:
        if len({(id(who), *(id(v.innermost) for v in weights)) for who, _, weights in calls}) > 1:
            raise RuntimeError(
                "The replicas apply gradients to different variables, or with different "
                "optimizers. Make the optimizer outside `run`, and list the variables in one order."
            )
        gradients, variables = add_up([call.gradients for call in calls]), calls[0].variables
        gradients = peers().combine(
            "sum", gradients, "applies gradients", *[v.name for v in variables]
        )
        if variables and all(gradient is None for gradient in gradients):
            raise ValueError(
                f"No gradient was given for any of {[v.name for v in variables]}. Compute the loss "
                "from these variables, inside the tape's `with` block."
            )
        # Nothing is written until all is computed, since computing may run out of memory.
        count = next_count(self.iterations.stored())
        if variables:
            self._step(gradients, variables, None)
        self.iterations.assign(count)

    def _step(
        self, gradients: Gradients, variables: Sequence[Variable], keep: Array | None
    ) -> None:
        """Update the weights and the state, but not `iterations`. It runs outside any replica.

        Each gradient is None, or summed, dense and of its variable's widened dtype. `keep` is None
        or a boolean scalar, which may be traced; where it is false, everything stays as it was.
        """
        totals: dict[Variable, Array] = {}
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None:
                weight = variable.innermost
                totals[weight] = totals[weight] + gradient if weight in totals else gradient
        writes = self._slots_for([variables]).step(totals)
        if keep is not None:
            writes = [(v, jnp.where(keep, value, v.stored())) for v, value in writes]
        for variable, value in writes:
            variable.assign(value)

    def __setattr__(self, name: str, value: object) -> None:
        # Keras's way would do nothing here, and the state belongs to one transformation.
        if name in ("learning_rate", "lr") or (name == "transformation" and name in vars(self)):
            raise AttributeError(
                "An optimizer's settings are fixed. Give it a Variable as its learning rate, and "
                "assign to that."
            )
        super().__setattr__(name, value)

    @property
    def built(self) -> bool:
        """Whether the state has been made."""
        return self._slots is not None

    def build(self, var_list: PyTree) -> None:
        """Make the state for a tree of variables now. Each step may then update any of them."""
        collective(self._slots_for, as_weights(var_list))

    def _slots_for(self, requests: Sequence[Sequence[Variable]]) -> Slots:
        if self._slots is None:
            self._slots, self._saved = Slots(self.transformation, requests[0], self._saved), None
        check_built_for(requests[0], set(self._slots.weights.values()))
        return self._slots

    @property
    def variables(self) -> list[Variable]:
        """The variables that hold the state, `iterations` first."""
        return list(self.state_variables().values())

    def state_variables(self) -> dict[str, Variable]:
        """Return "iterations" and the slots, such as "state/0/mu/linear/w", by their names.

        A restored optimizer that isn't built yet lists what it was given, so it can be saved again.
        """
        slots = self._slots.variables if self._slots else self._saved or {}
        return {"iterations": self.iterations, **slots}

    def check_restore(self, values: Saved) -> None:
        """Raise a ValueError that lists each way in which `values` is known not to fit."""
        saved, wanted = (
            {name: x for name, x in state.items() if not self._is_deferred(name)}
            for state in (values, self.state_variables())
        )
        check_fit(saved, wanted)

    def _is_deferred(self, name: str) -> bool:
        """Say whether this may name a slot that is yet to be made, and so can't be checked."""
        return not self.built and name.startswith("state/")

    def restore_later(self, values: Saved) -> None:
        """Take on the saved values of `state_variables()`, given as arrays under the same names.

        State that exists is set at once. The rest starts from these values when it is made, and
        only then can be checked: that step raises ValueError on a mismatch, and changes nothing.
        """
        self.check_restore(values)
        self.iterations.assign(values["iterations"])
        slots = {name: value for name, value in values.items() if name != "iterations"}
        if self._slots is not None:
            for name, value in slots.items():
                slot = self._slots.variables[name]
                slot.assign(jnp.asarray(value, slot.dtype))
        elif slots or int(values["iterations"]):
            hold = functools.partial(DEFAULT.make_variable, trainable=False)
            self._saved = {n: hold(initial_value=x, dtype=x.dtype) for n, x in slots.items()}
        else:  # it was saved before it had any state
            self._saved = None


class SGD(Optimizer):
    """`sgd` as an object."""

    def __init__(
        self,
        learning_rate: ScalarOrSchedule,
        momentum: Scalar | None = None,
        nesterov: bool = False,
        accumulator_dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(sgd(learning_rate, momentum, nesterov, accumulator_dtype))


class Adam(Optimizer):
    """`adam` as an object."""

    def __init__(
        self,
        learning_rate: ScalarOrSchedule,
        b1: Scalar = 0.9,
        b2: Scalar = 0.999,
        eps: Scalar = 1e-8,
        eps_root: Scalar = 0.0,
        mu_dtype: DTypeLike | None = None,
        *,
        nesterov: bool = False,
    ) -> None:
        super().__init__(adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov))


class RMSprop(Optimizer):
    """`rmsprop` as an object."""

    def __init__(
        self,
        learning_rate: ScalarOrSchedule,
        decay: Scalar = 0.9,
        eps: Scalar = 1e-8,
        initial_scale: Scalar = 0.0,
        eps_in_sqrt: bool = True,
        centered: bool = False,
        momentum: Scalar | None = None,
        nesterov: bool = False,
        bias_correction: bool = False,
    ) -> None:
        settings = (decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov)
        super().__init__(rmsprop(learning_rate, *settings, bias_correction))


def check_built_for(variables: Iterable[Variable], known: Container[Variable]) -> None:
    if unknown := [v.name for v in variables if v.innermost not in known]:
        raise ValueError(
            f"This optimizer was built for other variables, and has no state for {unknown}. "
            "Call `build` with all the variables before the first step, or make another one."
        )


def as_weights(var_list: PyTree) -> list[Variable]:
    """Return the variables of a tree, or of an iterable such as a dict's `values()`."""
    if isinstance(var_list, Iterator | ValuesView):
        var_list = list(var_list)
    return [_as_weight(leaf) for leaf in tree.leaves(var_list)]


def _as_weight(variable: object) -> Variable:
    if not isinstance(variable, Variable):
        raise TypeError(
            f"An optimizer object updates Variables, but got {type(variable).__name__}. Pairs are "
            "(gradient, variable), and `variables.from_tree(params)` makes variables of arrays."
        )
    if not is_float(variable.true_dtype):
        raise ValueError(
            f"The variable {variable.name!r} stores {variable.true_dtype}, so it has no gradient. "
            "Leave it out, or make it a float."
        )
    return variable


def _as_gradient(gradient: Gradient, variable: Variable) -> Array | None:
    if gradient is None:
        return None
    if isinstance(gradient, PerReplica):
        raise TypeError(
            "This gradient has a value for each replica. Apply it inside `strategy.run`, or sum it "
            "first with `strategy.reduce`."
        )
    shape, dtype = variable.shape, accumulator(variable.true_dtype)
    if not isinstance(gradient, IndexedSlices):
        return _with_shape(jnp.asarray(gradient, dtype), shape, variable)
    indices = as_indices(gradient.indices)
    rows = _with_shape(jnp.asarray(gradient.values, dtype), indices.shape + shape[1:], variable)
    dense: Array = jnp.zeros(shape, dtype).at[indices].add(rows, wrap_negative_indices=False)
    return dense


def _with_shape(gradient: Array, shape: tuple[int, ...], variable: Variable) -> Array:
    if gradient.shape != shape:
        raise ShapeError(
            f"The gradient for {variable.name!r} should have the shape {shape}, not "
            f"{gradient.shape}. List the gradients in the order of their variables."
        )
    return gradient


class Bop(Optimizer):
    """`bop` as an object. Give it the binary variables only, with a `CaseOptimizer`.

    A variable that is quantized to more than one bit raises ValueError.
    """

    def __init__(
        self, threshold: ScalarOrSchedule = 1e-8, gamma: ScalarOrSchedule = 1e-4, name: str = "Bop"
    ) -> None:
        super().__init__(bop(threshold, gamma))
        self.name = name

    def _step(
        self, gradients: Gradients, variables: Sequence[Variable], keep: Array | None
    ) -> None:
        for variable in variables:
            if (bits := getattr(variable, "precision", None)) not in (None, 1):
                raise ValueError(
                    f"Bop would make {variable.name} ±1, but it has {bits} bits. Share out the "
                    "variables: `CaseOptimizer((Bop.is_binary_variable, Bop()), "
                    "default_optimizer=...)`."
                )
        super()._step(gradients, variables, keep)

    @staticmethod
    def is_binary_variable(var: object) -> bool:
        """Return whether `var` has a `precision` of 1, such as `NoOp(precision=1)` gives it."""
        return bool(getattr(var, "precision", None) == 1)
