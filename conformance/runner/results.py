"""The outcome of one case on one target."""

import re
from dataclasses import dataclass, field
from typing import Literal, get_args

# "known" is for a failure that the target has declared in advance.
Outcome = Literal["passed", "failed", "known", "skipped", "not_implemented"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclass(frozen=True)
class Result:
    """One case on one target."""

    id: str
    chapter: str
    clauses: tuple[str, ...]
    operations: tuple[str, ...]
    target: str
    outcome: Outcome
    ok: bool  # False if it fails the run: it failed, or is not implemented in a strict run
    message: str  # why it did not pass
    rerun: str = ""  # a shell command that repeats it, where it is not ok and there is one
    bound_used: float | None = None  # its largest error, as a share of that error's bound
    seconds: float = field(default=0.0, compare=False)


def printable(text: str) -> str:
    r"""Spell out the characters that XML forbids and that a terminal would obey.

    >>> print(printable("bell\a"))
    bell\x07
    """
    forbidden = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
    return re.sub(forbidden, lambda match: ascii(match[0])[1:-1], text)
