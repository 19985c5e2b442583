"""A context holds what one run of a model reads and writes: parameters, state and random keys.

Modules hold none of it. They look in the frame that is in force, which says which context this is
and which method of which module is running.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from refnn.core.array import Array
from refnn.core.scope import Scope
from refnn.modules.errors import describe, outside_context, unnamed_module
from refnn.modules.naming import Names
from refnn.modules.sequence import PRNGSequence, SequenceState
from refnn.modules.store import ABSENT, Bundles, FrozenStore, Params, State, Store

if TYPE_CHECKING:
    from refnn.modules.module import Module


class Frame(NamedTuple):
    """Where a run is. Each method call has its own."""

    context: "Context"
    keys: PRNGSequence | None  # The context's, unless `with_rng` has replaced them.
    names: Names  # Those of the modules built in this frame so far.
    module: "Module | None" = None
    method: str = "__call__"
    caller: "Frame | None" = None

    @property
    def path(self) -> str:
        """Where parameters and state are filed from here."""
        if self.module is None:
            return "~"
        try:
            return self.module.module_name
        except AttributeError:
            raise unnamed_module(self.module) from None

    def calling(self, module: "Module", method: str) -> "Frame":
        """The frame of a call made from this one. Its names start afresh."""
        return Frame(self.context, self.keys, Names(), module, method, self)


# A cached program would skip the naming of modules and the making of entries, hence "inline".
FRAME: Scope[Frame | None] = Scope("frame", None, under_jit="inline")

# While a lifted `init` runs: what will be put before its paths, such as "outer/lifted/".
LIFTED_PREFIX = Scope("lifted prefix", "")

# The ways out of the open contexts. They aren't kept on a Context, which threads may share.
_ENTERED: Scope[tuple[AbstractContextManager[Any], ...]] = Scope("entered contexts", ())


def current_frame(user: str) -> Frame:
    """The frame in force. Outside a context it raises a ValueError that blames `user`."""
    frame = FRAME.get()
    if frame is None:
        raise outside_context(user)
    return frame


class Context:
    """What `new_context` returns. It can be entered again, and goes on where it left off."""

    def __init__(self, params: Params | None, state: State, keys: PRNGSequence | None) -> None:
        self.initializing = params is None
        self.params = Store({}) if params is None else FrozenStore(params)
        self.state = Store(state)
        self.calls: set[tuple[str, str]] = set()  # (caller, callee), for `Module.params_dict`.
        self.initial_state = Store(state)
        self.exit_checks: list[Callable[[], None]] = []  # Run once, unless the block raised.
        self._keys = keys
        self._names = Names()

    def __enter__(self) -> "Context":
        block = FRAME.set(Frame(self, self._keys, self._names))
        block.__enter__()
        _ENTERED.assign((*_ENTERED.get(), block))
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        *outer, block = _ENTERED.get()
        _ENTERED.assign(tuple(outer))
        block.__exit__(None, None, None)
        checks, self.exit_checks = self.exit_checks, []
        if kind is None:
            for check in checks:
                check()

    def write_state(self, path: str, name: str, value: Any) -> None:
        """Set a state entry. The first value that it ever has is remembered as well."""
        if self.state.get(path, name) is ABSENT:
            self.initial_state.put(path, name, value)
        self.state.put(path, name, value)

    def collect_params(self) -> Bundles:
        """The parameters, as `{path: {name: value}}`."""
        return self.params.collect()

    def collect_state(self) -> Bundles:
        """The latest value of each state entry."""
        return self.state.collect()

    def collect_initial_state(self) -> Bundles:
        """The first value of each state entry."""
        return self.initial_state.collect()


def new_context(
    *,
    params: Params | None = None,
    state: State | None = None,
    rng: Array | int | PRNGSequence | SequenceState | None = None,
) -> Context:
    """Return a context, inside whose `with` block modules can be built and called.

    Without `params`, parameters are made when first asked for; with them, none can be added.
    `params` and `state` are copied, and raise TypeError unless they are mappings. `rng` is a key,
    a seed, a `PRNGSequence` (which is advanced) or its `internal_state`, else ValueError.

    >>> import refnn as hk
    >>> with hk.new_context() as context:
    ...     hk.set_state("steps", 1)
    ...     hk.set_state("steps", 2)
    >>> context.collect_initial_state(), context.collect_state()
    ({'~': {'steps': 1}}, {'~': {'steps': 2}})
    """
    if params is not None:
        _check_mapping("params", params)
    if state is not None:
        _check_mapping("state", state)
        for path, bundle in state.items():
            _check_mapping(f"state[{path!r}]", bundle)
    keys = rng if rng is None or isinstance(rng, PRNGSequence) else PRNGSequence(rng)
    return Context(params, state or {}, keys)


def running_init() -> bool:
    """Whether parameters may be made here: true in `init`, false in `apply`."""
    return current_frame("running_init").context.initializing


def current_name() -> str:
    """The path of the module or name scope that is running, or "~" at the top level."""
    return current_frame("current_name").path


def _check_mapping(what: str, value: object) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{what} must be a mapping, but it is {describe(value)}. Parameters and state have "
            "two levels: {module_path: {name: value}}."
        )
