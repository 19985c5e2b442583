"""To unroll a core is to run it along a sequence: in a Python loop, or as the body of a `scan`."""

from collections.abc import Callable
from operator import itemgetter

from refnn import numpy as jnp
from refnn import tree
from refnn.core.dtypes import accumulator
from refnn.core.typing import PyTree
from refnn.modules.control import scan
from refnn.transforms.control.scan import scan_length

Core = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


def static_unroll(
    core: Core, input_sequence: PyTree, initial_state: PyTree, time_major: bool = True
) -> tuple[PyTree, PyTree]:
    """Call `core` once for each step, and return the stacked outputs and the last state.

    Sequences are trees of `[time, batch, ...]`, or of `[batch, time, ...]` unless `time_major`.
    Raises ValueError if their lengths differ or are zero.
    """
    sequence = _swap_unless(time_major, tree.map(jnp.asarray, input_sequence))
    state, outputs = initial_state, []
    for time in range(scan_length(sequence, None)):
        output, state = core(tree.map(itemgetter(time), sequence), state)
        outputs.append(output)
    if not outputs:
        raise ValueError("An empty sequence leaves no outputs to stack. Use `dynamic_unroll`.")
    return _swap_unless(time_major, tree.map(lambda *steps: jnp.stack(steps), *outputs)), state


def dynamic_unroll(
    core: Core,
    input_sequence: PyTree,
    initial_state: PyTree,
    time_major: bool = True,
    reverse: bool = False,
    return_all_states: bool = False,
    unroll: int = 1,
) -> tuple[PyTree, PyTree]:
    """Like `static_unroll`, but one `scan`, so the cost of tracing doesn't grow with the length.

    With `reverse` the core reads the last step first, and each output stays at its input's time.
    With `return_all_states` the state after every step is returned, stacked like the outputs.
    Raises TypeError if a step changes the state's shape or dtype.

    >>> def running_sum(x, total):
    ...     return total + x, total + x
    >>> sums, total = dynamic_unroll(running_sum, jnp.array([1, 2, 3]), 0)
    >>> sums.tolist(), total.item()
    ([1, 3, 6], 6)
    """

    def step(state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        output, next_state = core(inputs, state)
        _check_dtypes(state, next_state)
        return next_state, (output, next_state if return_all_states else None)

    sequence = _swap_unless(time_major, input_sequence)
    last, stacked = scan(step, initial_state, sequence, reverse=reverse, unroll=unroll)
    outputs, states = _swap_unless(time_major, stacked)
    return outputs, states if return_all_states else last


def _check_dtypes(state: PyTree, next_state: PyTree) -> None:
    """`scan` would widen a 16-bit state, but whoever cast it meant the core to run in 16 bits."""
    for old, new in zip(tree.leaves(state), map(jnp.asarray, tree.leaves(next_state))):
        if old.dtype != new.dtype == accumulator(old.dtype):
            raise TypeError(
                f"The core takes a state of {old.type} but returns {new.type}. Give the state, the "
                "inputs and the parameters one dtype."
            )


def _swap_unless(time_major: bool, sequence: PyTree) -> PyTree:
    """Turn `[batch, time, ...]` into `[time, batch, ...]` or back, unless time is first already."""
    return sequence if time_major else tree.map(lambda x: jnp.swapaxes(x, 0, 1), sequence)
