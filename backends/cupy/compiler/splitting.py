"""A fusion that is too large for one kernel is split."""

from collections.abc import Iterator

from refnn.backends.fusion import Fusion

MAX_ARRAYS = 16  # that a fused kernel reads and writes, so that it stays within its registers
MAX_STEPS = 128


def split(fusion: Fusion) -> Iterator[Fusion]:
    """Halve a fusion until each piece fits in one kernel."""
    steps = fusion.steps
    if len(steps) == 1 or (
        len(steps) <= MAX_STEPS and len(fusion.inputs + fusion.outputs) <= MAX_ARRAYS
    ):
        yield fusion
        return
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    for half, later in [(first, second), (second, [])]:
        made = dict.fromkeys(i for step in half for i in step.outputs)
        read = dict.fromkeys(i for step in half for i in step.inputs if i not in made)
        needed = {*fusion.outputs, *(i for step in later for i in step.inputs)}
        yield from split(Fusion(half, tuple(read), tuple(i for i in made if i in needed)))
