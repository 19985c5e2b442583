"""`refnn diff` runs a user's function, or a saved call, and shows the first wrong operation."""

import argparse
import inspect
import os
import shlex
from collections.abc import Callable
from pathlib import Path

from refnn.backends import Backend, get
from refnn.cli.paths import check_writable, search_here, writing
from refnn.cli.reports import refusing, users_code
from refnn.conformance.operations.checks import upload
from refnn.conformance.runner.checking.loading import load
from refnn.conformance.runner.diff import Checker, Difference
from refnn.conformance.runner.errors import UsageError
from refnn.conformance.runner.results import printable
from refnn.conformance.runner.serialization import load_call
from refnn.conformance.runner.targets import loading
from refnn.core.placement import current_backend


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if every operation is within its bound; 1 if one is not; 2 for wrong "
        "usage, a function that raises, or one that calls none of the backend's kernels."
    )
    parser.add_argument(
        "subject",
        metavar="module:function",
        help="a function of no arguments that runs your model, or a file that was saved by a diff",
    )
    parser.add_argument(
        "--backend",
        default="cpu",
        metavar="NAME",
        help="the backend to check: a name, or module:attribute (default: %(default)s)",
    )
    parser.add_argument(
        "--against",
        default="reference",
        metavar="NAME",
        help="the backend that is taken to be right (default: %(default)s)",
    )
    parser.add_argument(
        "--save",
        type=Path,
        default=Path("refnn-diff.safetensors"),
        metavar="FILE",
        help="where to save the wrong operation's inputs (default: %(default)s)",
    )


@refusing
def main(options: argparse.Namespace) -> int:
    """Return 0 if all is within bounds, 1 if not, and 2 if the run could not be made."""
    search_here(options.subject, options.backend, options.against)
    saved = os.path.isfile(options.subject) and not options.subject.endswith(".py")
    with users_code(options.subject):
        checker = Checker(_backend(options.backend), _backend(options.against))
        function = _saved_call(options.subject) if saved else _function(options.subject)
        if not saved:
            check_writable([options.save])
        found = checker.run(function)
    name, count = checker.backend.name, checker.count
    if not count:
        raise UsageError(f"{options.subject} called no kernel of {name}, so nothing was compared.")
    if found is None:
        verdict = f"PASSED on {name}: no call of a kernel left its bound ({count:,} compared)"
    else:
        verdict = f"FAILED on {name}: {found.operation}, at call {count:,} of a kernel\n"
        verdict += found.message if saved else f"{found}\nRerun: {_save(found, options)}"
    print(printable(verdict))
    return 0 if found is None else 1


def _save(found: Difference, options: argparse.Namespace) -> str:
    """Save the wrong call, and return the command that reruns it."""
    with writing(options.save):
        found.save(options.save)
    words = ["refnn", "diff", str(options.save), "--backend", options.backend]
    words += ["--against", options.against] if options.against != "reference" else []
    return shlex.join(words)


def _backend(name: str) -> Backend:
    with loading(name):
        return get(name)


def _saved_call(path: str) -> Callable[[], object]:
    op, args, params = load_call(path)
    return lambda: op.results(*upload(args, current_backend()), **params)


def _function(name: str) -> Callable[[], object]:
    if ":" not in name:
        raise UsageError(f"{name!r} is no module:function, as in model:main, nor a saved call.")
    function = load(name)
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UsageError(
            f"{name} must take no arguments. Wrap it in a function that makes its inputs."
        ) from error
    return function
