"""A case optimizer shares the variables out among other optimizers, and steps them as one.

It is one optimizer to whatever stands outside it: the replicas have one collective, one count
of steps, and one decision to skip a step.
"""

from collections.abc import Callable, Sequence

from refnn.core.array import Array
from refnn.core.errors import warn
from refnn.core.typing import PyTree
from refnn.distribute.replicas import collective
from refnn.optim.objects import Gradients, Optimizer, as_weights, check_built_for
from refnn.optim.slots import Saved
from refnn.variables.variable import Variable

_STATE = "state/"  # how the name of every slot starts


class CaseOptimizer(Optimizer):
    """Trains each variable with the optimizer whose predicate accepts it, or else the default.

    The predicates are asked once, at the first step or in `build`. It raises ValueError if two
    accept one variable, or one accepts none. A variable that is left over with no default isn't
    trained, and gets a warning.

    >>> from refnn.optim import SGD
    >>> w, b = Variable(1.0, name="w"), Variable(1.0, name="b")
    >>> is_bias = lambda variable: variable.name == "b:0"
    >>> optimizer = CaseOptimizer((is_bias, SGD(0.5)), default_optimizer=SGD(0.25))
    >>> optimizer.minimize(lambda: w + b, [w, b])
    >>> float(w), float(b)
    (0.75, 0.5)
    """

    def __init__(
        self,
        *predicate_optimizer_pairs: tuple[Callable[[Variable], bool], Optimizer],
        default_optimizer: Optimizer | None = None,
        name: str = "optimizer_case",
    ) -> None:
        self._parts = _named_parts(predicate_optimizer_pairs, default_optimizer)
        self.pred_opt_pairs = predicate_optimizer_pairs
        self.default = default_optimizer
        self.optimizers = list(self._parts.values())
        self.name = name
        self.iterations = self.optimizers[0].iterations
        for optimizer in self.optimizers[1:]:
            optimizer.iterations = self.iterations
        self._owners: dict[Variable, Optimizer | None] | None = None

    def _step(
        self, gradients: Gradients, variables: Sequence[Variable], keep: Array | None
    ) -> None:
        owners = self._owners_of([variables])
        for optimizer in self.optimizers:
            mine = [i for i, owner in enumerate(owners) if owner is optimizer]
            if any(gradients[i] is not None for i in mine):
                optimizer._step([gradients[i] for i in mine], [variables[i] for i in mine], keep)

    @property
    def built(self) -> bool:
        return self._owners is not None

    def build(self, var_list: PyTree) -> None:
        collective(self._owners_of, as_weights(var_list))

    def _owners_of(self, requests: Sequence[Sequence[Variable]]) -> list[Optimizer | None]:
        if self._owners is None:
            self._owners = self._share_out(requests[0])
        check_built_for(requests[0], self._owners)
        return [self._owners[v.innermost] for v in requests[0]]

    def _share_out(self, variables: Sequence[Variable]) -> dict[Variable, Optimizer | None]:
        """Build every optimizer before any steps, so that a failure leaves the weights alone."""
        owners = {v.innermost: self._owner(v) for v in variables}
        for i, (_, optimizer) in enumerate(self.pred_opt_pairs):
            if optimizer not in owners.values():
                raise ValueError(
                    f"The {type(optimizer).__name__} of case {i} did not claim any variables of "
                    f"{[v.name for v in variables]}. Check its predicate; `is_binary_variable` "
                    "needs a QuantizedVariable of precision 1."
                )
        if left := [v.name for v, owner in owners.items() if owner is None]:
            warn(f"No `default_optimizer` provided, so nothing will train {left}.")
        for optimizer in self.optimizers:
            optimizer.build([v for v in variables if owners[v.innermost] is optimizer])
        return owners

    def _owner(self, variable: Variable) -> Optimizer | None:
        cases = [i for i, (accepts, _) in enumerate(self.pred_opt_pairs) if accepts(variable)]
        if len(cases) > 1:
            raise ValueError(
                f"The variable {variable.name!r} is claimed by multiple optimizers, those of the "
                f"cases {cases}. Make the predicates exclude each other."
            )
        return self.optimizers[cases[0]] if cases else self.default

    def state_variables(self) -> dict[str, Variable]:
        """Return "iterations", and each optimizer's slots under "state/case_0/" and so on."""
        return {"iterations": self.iterations} | {
            prefix + name.removeprefix(_STATE): variable
            for prefix, optimizer in self._parts.items()
            for name, variable in optimizer.state_variables().items()
            if name != "iterations"
        }

    def _is_deferred(self, name: str) -> bool:
        return any(
            name.startswith(prefix) and optimizer._is_deferred(_STATE + name.removeprefix(prefix))
            for prefix, optimizer in self._parts.items()
        )

    def restore_later(self, values: Saved) -> None:
        self.check_restore(values)
        for prefix, optimizer in self._parts.items():
            names = [name for name in values if name.startswith(prefix)]
            share = {_STATE + name.removeprefix(prefix): values[name] for name in names}
            optimizer.restore_later({"iterations": values["iterations"], **share})


def _named_parts(pairs: Sequence[object], default: object) -> dict[str, Optimizer]:
    """Check the arguments, and return each optimizer by the prefix of its state's names."""
    parts = {}
    for i, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])):
            raise TypeError(
                f"Case {i} must be a pair of a callable predicate and an optimizer, not {pair!r}. "
                "The optimizer for the rest goes by keyword: `default_optimizer=...`."
            )
        parts[f"case_{i}"] = pair[1]
    if default is not None:
        parts["default"] = default
    for case, optimizer in parts.items():
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"The optimizer for {case} must be an Optimizer object, such as "
                f"`Adam(1e-3)` or `Optimizer(transformation)`, not {type(optimizer).__name__}."
            )
        if hasattr(optimizer, "loss_scale"):
            raise TypeError(
                f"The optimizer for {case} scales the loss, which all the cases share. Wrap the "
                "whole instead: `LossScaleOptimizer(CaseOptimizer(...))`."
            )
    if not parts or len(set(parts.values())) < len(parts):
        raise ValueError(
            "A CaseOptimizer needs at least one optimizer, and a separate one for each case. To "
            "share one, join the predicates with `or`."
        )
    return {f"{_STATE}{case}/": optimizer for case, optimizer in parts.items()}
