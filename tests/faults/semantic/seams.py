"""A fault is an interceptor: it is handed the real function, and then the arguments of a call.

fault = caught_by("test_keys.py")

@fault("one key too many", PRNGSequence, "take")  # an attribute of a class, object or module
def _(take, keys, num):
    return take(keys, num + 1)

@fault("every seed is 0", random.PRNGKey)  # a function, in each module that has imported it
def _(PRNGKey, seed):
    return PRNGKey(0)
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

NO_FAULT = "no fault"  # wraps the seams of all the faults, and passes every call on


class Fault(NamedTuple):
    cases: str  # the file of cases that must catch it
    interceptor: Callable
    seam: tuple


FAULTS: dict[str, Fault] = {}


def caught_by(cases):
    def fault(name, *seam):
        def register(interceptor):
            assert name not in FAULTS, f"Two faults are named {name!r}."
            FAULTS[name] = Fault(cases, interceptor, seam)

        return register

    return fault


def intercepted(function, interceptor):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return interceptor(function, *args, **kwargs)

    return wrapper


@contextmanager
def planted(name):
    """Hold a fault in place for a block. Raises if its seam is gone, or takes other arguments."""
    if name == NO_FAULT:
        interceptors = {fault.seam: _pass_on for fault in FAULTS.values()}
    else:
        interceptors = {FAULTS[name].seam: FAULTS[name].interceptor}
    places = {seam: _places(*seam) for seam in interceptors}
    with ExitStack() as patches:
        for seam, interceptor in interceptors.items():
            real = getattr(*places[seam][0])
            _check_arguments(interceptor, real)
            wrapper = intercepted(real, interceptor)
            for owner, attribute in places[seam]:
                patches.enter_context(mock.patch.object(owner, attribute, wrapper))
        yield


def _pass_on(function, /, *args, **kwargs):
    return function(*args, **kwargs)


def _places(owner, attribute=None):
    if attribute:
        return [(owner, attribute)]
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "refnn"]
    places = [(m, name) for m in modules for name, value in vars(m).items() if value is owner]
    if not places:
        raise LookupError(f"No module of refnn holds {owner}. Name its owner and its attribute.")
    return places


def _check_arguments(interceptor, real):
    """Check that each of the two accepts the arguments that the other requires."""
    faulty, usual = inspect.signature(functools.partial(interceptor, real)), inspect.signature(real)
    for caller, callee in (faulty, usual), (usual, faulty):
        positional = [p for p in caller.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        callee.bind_partial(*[p for p in positional if p.default is p.empty])
