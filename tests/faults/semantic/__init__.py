"""Wrappers around refnn's functions and methods, each of which gets one behaviour wrong."""

from . import (  # noqa: F401
    engine_faults,
    module_faults,
    stack_faults,
    training_faults,
    variable_faults,
)
from .seams import FAULTS, NO_FAULT, planted

__all__ = ["FAULTS", "NO_FAULT", "planted"]
