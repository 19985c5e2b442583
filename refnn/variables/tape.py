"""A GradientTape is the tape of `refnn.grad`, with a `with` block in place of a function.

`grad` is told its sources beforehand. This tape watches each trainable variable that is read, and
is asked afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array, Mutable
from refnn.core.autodiff import Source, Tape, or_zeros
from refnn.core.cell import Cell
from refnn.core.errors import ShapeError
from refnn.core.identities import alias
from refnn.core.interpreter import Params, current, interpreter
from refnn.core.operation import Derivatives, Operation
from refnn.core.typing import PyTree
from refnn.variables.variable import OWNERS, Variable


class _Recorder(Tape):
    """A tape that can pause, and that finds variables by itself."""

    def __init__(self, watches_accessed: bool) -> None:
        super().__init__()
        self.watches_accessed = watches_accessed
        self.paused, self.shared = False, True

    def clear(self) -> None:
        self.entries, self.live, self.reads, self._watched = [], set(), {}, []
        self.strays = {}

    def follows(self, array: Array) -> bool:
        return not self.paused and super().follows(array)

    def follows_cell(self, cell: Cell) -> bool:
        return not self.paused and (cell in self.reads or self._trainable(cell) is not None)

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        if self.paused:
            return self.below.apply(op, args, params)
        return super().apply(op, args, params)

    def read(self, cell: Cell) -> PyTree:
        if self.paused:  # the alias parts the value from any write that was recorded
            value = self.below.read(cell)
            return alias(value) if cell in self.reads else value
        if cell not in self.reads and (variable := self._trainable(cell)) is not None:
            self.watch(variable)
        return super().read(cell)

    def _trainable(self, cell: Cell) -> Variable | None:
        variable = OWNERS.get(cell) if self.watches_accessed else None
        return variable if variable is not None and variable.trainable else None


class GradientTape:
    """Records what is computed within a `with` block, to differentiate it afterwards.

    Trainable variables are watched as they are read, unless `watch_accessed_variables` is false.
    Only a `persistent` tape gives more than one gradient. Tapes nest, for higher derivatives.

    >>> x = Variable(3.0)
    >>> with GradientTape() as tape:
    ...     y = x * x
    >>> tape.gradient(y, x)
    Array(6., dtype=float32)
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent = persistent
        self._tape = _Recorder(watch_accessed_variables)
        self._block: ExitStack | None = None  # while the `with` block runs
        self._spent = True  # nothing to differentiate: not yet entered, or used up
        self._variables: tuple[Variable, ...] = ()  # those that it watched before it was used up

    def __enter__(self) -> Self:
        if self._block is not None:
            raise ValueError("This tape is already recording. To nest tapes, make a second one.")
        self._tape.below = current()
        self._tape.paused = self._spent = False
        self._block = ExitStack()
        self._block.enter_context(self._tape.differentiating())
        return self

    def __exit__(self, *exception: object) -> None:
        if self._block is not None:
            self._block.close()
        self._block = None

    @property
    def recording(self) -> bool:
        """Whether its `with` block is running."""
        return self._block is not None

    def watch(self, tensor: PyTree) -> None:
        """Watch a tree of arrays and variables from now on. Any other leaf raises ValueError."""
        self._refuse_in_a_trace("watch")
        for source in _sources(tree.leaves(tensor), ValueError):
            self._tape.watch(source)

    def watched_variables(self) -> tuple[Variable, ...]:
        """Return the variables that are watched, oldest first, without their views."""
        if self._spent:
            return self._variables
        owners = {OWNERS.get(cell) for cell in self._tape.reads}
        return tuple(sorted((v for v in owners if v is not None), key=lambda v: v.serial))

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Record nothing within a `with` block. RuntimeError if the tape isn't recording."""
        if self._block is None or self._tape.paused:
            raise RuntimeError("stop_recording belongs inside the block of a recording tape.")
        self._refuse_in_a_trace("stop_recording")
        self._tape.paused = True
        try:
            yield
        finally:
            self._tape.paused = self._spent

    def reset(self) -> None:
        """Forget all that was recorded and watched. ValueError if the tape isn't recording."""
        if self._block is None or self._tape.paused:
            raise ValueError("reset belongs inside the block of a recording tape.")
        self._refuse_in_a_trace("reset")
        self._tape.clear()

    def _refuse_in_a_trace(self, method: str) -> None:
        if self._block is not None and current().bottom is not self._tape.bottom:
            raise TypeError(
                f"`{method}` was called in a traced function, on a tape outside it, which sees "
                "that function only as a whole. Call it outside, or use `stop_gradient`."
            )

    def gradient(
        self,
        target: PyTree,
        sources: PyTree,
        output_gradients: PyTree = None,
        unconnected_gradients: str = "none",
    ) -> PyTree:
        """Return the gradient of the sum of `target`, a tree, for each leaf of `sources`.

        A source is a variable, a watched array, or an array computed from those. One that the
        target doesn't depend on gets None, or zeros if `unconnected_gradients` is "zero".
        `output_gradients` weighs the targets' elements, with None for ones. A second call raises
        RuntimeError unless the tape is persistent.
        """
        if self._spent:
            raise RuntimeError(
                "This tape holds no recording. Compute inside `with tape:`, and call `gradient` "
                "only once, unless the tape is a `GradientTape(persistent=True)`."
            )
        if unconnected_gradients not in ("none", "zero"):
            raise ValueError(
                f'unconnected_gradients must be "none" or "zero", not {unconnected_gradients!r}.'
            )
        leaves, structure = tree.flatten(sources)
        flat = _sources(leaves, TypeError)
        targets = self._targets(target)
        seeds = _seeds(targets, output_gradients)
        with ExitStack() as afterwards:
            if not self._persistent:
                self._variables = self.watched_variables()
                self._tape.paused = self._spent = True
                afterwards.callback(self._tape.clear)
            found = self._differentiate(targets, seeds, flat)
        zeros = unconnected_gradients == "zero"
        return structure.unflatten(or_zeros(found, flat) if zeros else found)

    def _differentiate(
        self, targets: Sequence[Array], seeds: Sequence[Array], sources: Sequence[Source]
    ) -> Derivatives:
        """What `gradient` does with its checked, flat arguments. A subclass may do more."""
        if self._persistent:
            return self._backward(targets, seeds, sources)
        return self._tape.backward(self._tape.entries, targets, seeds, sources)  # frees as it goes

    def _backward(
        self, targets: Sequence[Array], seeds: Sequence[Array], sources: Sequence[Source]
    ) -> Derivatives:
        """Run one backward pass and keep the recording. It may be called in a traced body."""
        return self._tape.backward(list(self._tape.entries), targets, seeds, sources)

    def _targets(self, target: PyTree) -> list[Array]:
        if target is None:
            raise TypeError("The target of `gradient` is None. Did a function forget to return?")
        leaves = _sources(tree.leaves(target), TypeError)
        with ExitStack() as stack:
            if self._block is None:  # a variable's read must be on the tape, to be a target
                self._tape.below = current()
                stack.enter_context(interpreter.set(self._tape))
            return [jnp.asarray(leaf) for leaf in leaves]


def _sources(leaves: list[PyTree], error: type[Exception]) -> list[Source]:
    for leaf in leaves:
        if not isinstance(leaf, Array | Mutable):
            raise error(
                f"A tape follows Arrays and Variables, but got {type(leaf).__name__}. Convert it "
                "with `refnn.numpy.asarray` before it is watched and used."
            )
    return leaves


def _seeds(targets: Sequence[Array], output_gradients: PyTree) -> list[Array]:
    given = tree.leaves(output_gradients, is_leaf=lambda g: g is None)
    if output_gradients is None:
        given *= len(targets)
    if len(given) != len(targets):
        raise ValueError(
            f"There are {len(targets)} targets but {len(given)} output_gradients. Give an array "
            "for each target, or None for ones."
        )
    seeds = []
    for y, g in zip(targets, given, strict=True):
        seed = jnp.ones(y.shape, y.dtype) if g is None else jnp.asarray(g, y.dtype)
        if seed.shape != y.shape:
            raise ShapeError(f"The output gradient {seed.type} doesn't fit its target, {y.type}.")
        seeds.append(seed)
    return seeds
