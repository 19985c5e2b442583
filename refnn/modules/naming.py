"""A module's path depends only on where it is built, and on what was built there before it.

So running the same code again gives the same paths, and that is how `apply` finds the parameters
that `init` made.
"""

import dataclasses
import functools
import re
import threading

_FORCED = "FORCE:"
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_NUMBERED = re.compile(r"(.*)_(0|[1-9][0-9]*)")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")
_NUMBERING = threading.RLock()  # Threads that enter one context share its names.


@dataclasses.dataclass(slots=True, eq=False)
class Names:
    """The paths given out during one call of one method, or at the top level of a context.

    >>> names = Names()
    >>> [names.claim("mlp/", name) for name in ["a", "a", "a_7", "a"]]
    ['mlp/a', 'mlp/a_1', 'mlp/a_7', 'mlp/a_8']
    """

    _next_number: dict[str, int] = dataclasses.field(default_factory=dict)
    _taken: set[str] = dataclasses.field(default_factory=set)

    def copy(self) -> "Names":
        """Names that go on from these, without affecting them."""
        return Names(self._next_number.copy(), self._taken.copy())

    def claim(self, prefix: str, name: str) -> str:
        """Return the path for a new module called `name`. ValueError if there can be none."""
        forced = is_forced(name)
        stem, number = _parsed("" if forced else prefix, name)
        with _NUMBERING:
            if number is None:
                number = 0 if forced else self._next_number.get(stem, 0)
                path = f"{stem}_{number}" if number else stem
            else:
                path = f"{stem}_{number}"
            if path in self._taken and not forced:
                raise ValueError(
                    f"The module name {path!r} is not unique. A name that ends in a number is "
                    "taken as it is, and never renumbered. Choose another number, or pass "
                    f"name={stem.rpartition('/')[2]!r} to get the next free one. To share "
                    "parameters, call one module twice."
                )
            self._taken.add(path)
            self._next_number[stem] = max(self._next_number.get(stem, 0), number + 1)
        return path


@functools.lru_cache(maxsize=1024)  # Every `apply` builds the same modules again.
def _parsed(prefix: str, name: str) -> tuple[str, int | None]:
    """Check `name`, and split its path from the number that it ends in, if any."""
    path = name.removeprefix(_FORCED)
    parts = [p for p in path.split("/") if not p.startswith("~")] if is_forced(name) else [name]
    for part in parts:
        if not _IDENTIFIER.fullmatch(part):
            raise ValueError(
                f"{part!r} is not a valid module name. Use letters, digits and underscores, and "
                "begin with an ASCII letter or an underscore. For a path, use `name_scope` or "
                "`force_name`."
            )
    numbered = _NUMBERED.fullmatch(prefix + path)
    return (numbered[1], int(numbered[2])) if numbered else (prefix + path, None)


def force_name(name: str) -> str:
    """Make `name` the whole path of a module or a `name_scope`, wherever that is built.

    It is never numbered, so two modules that force one name share their parameters.
    """
    return _FORCED + name


def is_forced(name: str) -> bool:
    """Whether `name` came from `force_name`. TypeError if it is no string at all."""
    if not isinstance(name, str):
        raise TypeError(
            f"A module's name must be a string, but this is {name!r}. If it was meant for "
            "another argument, pass it by keyword."
        )
    return name.startswith(_FORCED)


def child_prefix(path: str, method: str) -> str:
    """What comes before the name of a module that is built in `method` of the module at `path`."""
    if method == "__call__":
        return f"{path}/"
    return f"{path}/~/" if method == "__init__" else f"{path}/~{method}/"


@functools.lru_cache(maxsize=256)
def snake_case(class_name: str) -> str:
    """The name of a module that was given none.

    >>> snake_case("BatchNorm"), snake_case("HTTPServer"), snake_case("Conv2D")
    ('batch_norm', 'http_server', 'conv2_d')
    """
    return _WORD_START.sub("_", class_name).lower()
