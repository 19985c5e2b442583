"""The conformance suite: a spec in numbered clauses, cases that check them, and their runner."""

from typing import TYPE_CHECKING, Any

from refnn.conformance.adapters import Adapter
from refnn.conformance.report import Report

if TYPE_CHECKING:
    from refnn.conformance.runner import run

__all__ = ["Adapter", "Report", "run"]


def __getattr__(name: str) -> Any:
    if name == "run":
        from refnn.conformance.runner import run

        return run
    raise AttributeError(name)
