"""What running code can ask about its context."""

from refnn.modules.bundles import Bundles
from refnn.modules.frame import current_frame


def current_name() -> str:
    """The path of the module or name scope that is running, or "~" at the top level."""
    return current_frame("current_name").path


def running_init() -> bool:
    """Whether parameters may be made here: true in `init`, false in `apply`."""
    return current_frame("running_init").context.initializing


def get_params() -> Bundles:
    """Every parameter of the context so far, as it is stored: no getter runs."""
    return current_frame("get_params").context.collect_params()


def get_initial_state() -> Bundles:
    """The first value of every state entry of the context so far. No getter runs."""
    return current_frame("get_initial_state").context.collect_initial_state()


def get_current_state() -> Bundles:
    """The latest value of every state entry of the context. No getter runs."""
    return current_frame("get_current_state").context.collect_state()
