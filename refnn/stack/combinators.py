"""The machine's layers under Trax's names: `Serial`, `Select` and `Fn`. `branching` has more."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial

from refnn import tree
from refnn.core.typing import Function, PyTree
from refnn.stack import errors, machine
from refnn.stack.base import Layer, Pair
from refnn.stack.bindings import store
from refnn.stack.machine import Key, Stack
from refnn.stack.protocol import Combined
from refnn.stack.pure import PureLayer
from refnn.stack.shapes import abstract, as_stack, from_stack

Combine = Callable[..., machine.Layer]


class Combinator(Combined, Layer):
    """The layer that `combine`, a function of the machine, makes of the sublayers."""

    _operands: Sequence[Layer] | None = None  # what `combine` takes, if that isn't the sublayers

    def __init__(self, combine: Combine, layers: Sequence[Layer], name: str | None = None) -> None:
        self._machine_rule, self._name, self._sublayers = combine, name or "", layers
        Layer.__init__(self, *self._machine()[:2], name)

    def init_weights_and_state(self, input_signature: PyTree) -> None:
        """Initialize each sublayer for the inputs that reach it."""
        if self._sublayers:
            weights, state, _ = self._machine().init(as_stack(abstract(input_signature)))
            store(self, weights=weights, state=state)

    def _machine(self) -> machine.Layer:
        layers = self._sublayers if self._operands is None else self._operands
        return self._machine_rule(*[layer._for_machine() for layer in layers])

    def _init_stack(self, shapes: Stack) -> machine.Initial:
        try:
            weights, state, outputs = self._machine().init(shapes)
            if len(outputs) != self._n_out:
                self._check_outputs(shapes, outputs)
            return weights, state, outputs
        except Exception as error:
            errors.blame(error, self, "init", shapes)

    def _pure_apply(self, inputs: PyTree, weights: PyTree, state: PyTree, key: Key) -> Pair:
        outputs, state = self._machine().apply(weights, state, key, as_stack(inputs))
        return from_stack(outputs), state


class Serial(Combinator):
    """Run layers one after another on the stack. Values that none of them reaches pass through.

    Nested lists of layers are flattened, and with no layers it does nothing. Anything else among
    them raises ValueError.
    """

    def __init__(
        self,
        *sublayers: PyTree,
        name: str | None = None,
        sublayers_to_print: Sequence[object] | None = None,
    ) -> None:
        given = () if len(sublayers) == 1 and sublayers[0] is None else sublayers
        layers = tree.leaves(given, is_leaf=lambda x: not isinstance(x, tuple | list))
        nothing = partial(machine.function, tuple, 1, 1)
        super().__init__(machine.serial if layers else nothing, layers, name)
        self._sublayers_to_print = sublayers_to_print


def Select(indices: Sequence[int], n_in: int | None = None, name: str | None = None) -> Layer:
    """Pop `n_in` values, and push those at `indices`, where 0 is the top.

    By default it pops down to the deepest index, so no indices and no `n_in` raise ValueError.
    """
    name = f"Select{indices}".replace(" ", "") if name is None else name
    return Combinator(partial(machine.select, tuple(indices), n_in), (), name)


class _Function(Combinator, PureLayer):
    _refuses_surplus = True


def _spread(f: Function, stack: Stack) -> Stack:
    return as_stack(f(*stack))


def Fn(name: str, f: Function, n_out: int = 1) -> PureLayer:
    """Return a layer that pops one value for each parameter of `f`, and pushes what it returns.

    Raises ValueError unless the number of parameters is fixed: no defaults, `*args` or `**kwargs`.
    """
    if not callable(f):
        raise TypeError(f"Fn takes a name and then a function, but its second argument is {f!r}.")
    n_in = 0
    for parameter in inspect.signature(f).parameters.values():
        has_default = parameter.default is not parameter.empty
        if parameter.kind is parameter.KEYWORD_ONLY and has_default:
            continue  # such as one that `functools.partial` has filled
        if has_default or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            raise errors.uncountable(parameter)
        n_in += 1
    return _Function(partial(machine.function, partial(_spread, f), n_in, n_out), (), name)
