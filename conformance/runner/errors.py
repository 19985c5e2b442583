"""A request that makes no sense is refused before any case runs, with the likely repair."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """The run that was asked for can't be made."""


def suggestion(given: str, names: Iterable[str]) -> str:
    """Return a sentence to append, with the names nearest to `given`, if any is near.

    >>> suggestion("tahn", ["exp", "tanh"])
    ' Did you mean tanh?'
    """
    spellings = {name.lower(): name for name in names}
    near = difflib.get_close_matches(given.lower()[:200], spellings, cutoff=0.7)
    return f" Did you mean {' or '.join(spellings[name] for name in near)}?" if near else ""
