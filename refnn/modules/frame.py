"""The frame says where a run is: in which context, and in which method of which module.

It is a scope, so code at any depth finds it without being passed anything. Entering a context
opens a frame, and so does each call of a module's method.
"""

from typing import TYPE_CHECKING, NamedTuple

from refnn.core.array import Array
from refnn.core.scope import Scope
from refnn.modules import errors
from refnn.modules.naming import Names
from refnn.modules.sequence import PRNGSequence

if TYPE_CHECKING:
    from refnn.modules.context import Context
    from refnn.modules.module import Module


class Frame(NamedTuple):
    """Where a run is."""

    context: "Context"
    keys: PRNGSequence | None  # The context's, unless `with_rng` has replaced them.
    names: Names  # Those of the modules built in this frame so far.
    module: "Module | None"  # None at the top level of a context.
    method: str
    caller: "Frame | None"  # At the top level, the frame in which the context was entered.
    # Every frame further in inherits these, in other contexts too.
    lifted_prefix: str = ""  # While a lifted `init` runs, what will be put before its paths.
    drawn: list[Array] | None = None  # While `optimize_rng_use` is counting, the keys drawn.
    repeating: "Context | None" = None  # The one whose `scan` is past the first step of `init`.

    @property
    def path(self) -> str:
        """Where parameters and state are filed from here."""
        if self.module is None:
            return "~"
        try:
            return self.module.module_name
        except AttributeError:
            raise errors.unnamed_module(self.module) from None

    @property
    def inherited(self) -> tuple[str, list[Array] | None, "Context | None"]:
        return self.lifted_prefix, self.drawn, self.repeating

    def calling(self, module: "Module", method: str) -> "Frame":
        """The frame of a call made from this one. Its names start afresh."""
        return Frame(self.context, self.keys, Names(), module, method, self, *self.inherited)


# A cached program would skip the naming of modules and the making of entries, hence "inline".
FRAME: Scope[Frame | None] = Scope("frame", None, under_jit="inline")


def current_frame(function: str) -> Frame:
    """The frame in force. Outside a context it raises a ValueError that names `function`."""
    frame = FRAME.get()
    if frame is None:
        raise errors.outside_context(function)
    return frame
