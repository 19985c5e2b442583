"""An error says where in the model it arose, and how to repair it.

No operation knows about modules. The method that an error passes through first adds its path.
"""

import reprlib
import traceback
from collections.abc import Mapping
from typing import Any

_RAISED_IN = "Raised in module "


class MissingRNGError(ValueError):
    """A key was drawn in a context that has none."""


class OutsideContextError(ValueError):
    """Something that needs a context was used where there is none."""


class NonEmptyStateError(ValueError):
    """A function that was transformed without state has some."""


def name_the_module(error: Exception, module: object, method: str) -> None:
    """Make `error` name `module`, unless it names a module further in already.

    refnn's own errors say it in their message. Anyone else's only get a note, which tracebacks
    show, since their messages may be matched or parsed.
    """
    texts = [*error.args, *getattr(error, "__notes__", ())]
    path = getattr(module, "module_name", None)
    if path is None or any(isinstance(text, str) and _RAISED_IN in text for text in texts):
        return
    place = f"{_RAISED_IN}{path!r} ({type(module).__name__}.{method})."
    if _is_ours(error):
        error.args = (f"{error.args[0]}\n{place}",)
    else:
        error.add_note(place)


def _is_ours(error: Exception) -> bool:
    """Whether `error` is a plain complaint, raised by refnn or by NumPy on refnn's behalf."""
    if not isinstance(error, TypeError | ValueError | IndexError) or error.args != (str(error),):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    sources = [f"{frame.f_globals.get('__name__')}." for frame, _ in frames]
    source = next(name for name in reversed(sources) if not name.startswith(("numpy.", "scipy.")))
    # Conformance cases live inside the package, but use it as anyone else does.
    return source.startswith("refnn.") and not source.startswith("refnn.conformance.")


def outside_context(user: str) -> OutsideContextError:
    """The error for calling `user` where no context is in force."""
    return OutsideContextError(
        f"`{user}` must be used as part of an `hk.transform` (here that is `refnn.transform`), "
        "which holds the parameters, state, keys and names. Build and call modules inside a "
        "function, and transform that:\n\n"
        "    model = refnn.transform(lambda x: refnn.Linear(10)(x))\n"
        "    params = model.init(key, x)\n"
        "    y = model.apply(params, None, x)\n\n"
        "Or work inside `with refnn.new_context(rng=key):`. A new thread starts outside every "
        "context."
    )


def unnamed_module(module: object) -> ValueError:
    """The error for a module whose constructor hasn't called `Module.__init__`."""
    kind = type(module).__name__
    return ValueError(
        f"{kind} has no name, so it can't own parameters or modules. Its constructor must call "
        "the one above it before anything else:\n\n"
        f"    class {kind}(refnn.Module):\n"
        "        def __init__(self, ..., name=None):\n"
        "            super().__init__(name=name)\n\n"
        "In a dataclass, begin `__post_init__` with `super().__post_init__()`."
    )


def describe(value: Any) -> str:
    """A few words for a value that isn't what was expected."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array {value.dtype}{list(value.shape)}"
    if isinstance(value, Mapping | tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    return reprlib.repr(value)
