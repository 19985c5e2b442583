"""`refnn diff` runs a user's function, or a saved call, and shows the first wrong operation."""

import argparse
import faulthandler
import inspect
import os
import pkgutil
import shlex
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from refnn.backends import Backend, BackendUnavailableError, get
from refnn.cli.paths import check_writable, search_here, writing
from refnn.conformance.operations.checks import upload
from refnn.conformance.runner.diff import Checker
from refnn.conformance.runner.errors import UsageError, suggestion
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


def main(options: argparse.Namespace) -> int:
    """Return 0 if all is within bounds, 1 if not, and 2 if the run could not be made."""
    search_here(options.subject, options.backend, options.against)
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # so that a kernel that crashes leaves a traceback on stderr
    try:
        status, report = _diff(options)
    except (UsageError, BackendUnavailableError) as error:
        print(f"refnn diff: {printable(str(error))}", file=sys.stderr)
    except Exception:
        print(printable(traceback.format_exc()), file=sys.stderr)
        print(f"refnn diff: {printable(options.subject)} raised the error above.", file=sys.stderr)
    else:
        print(printable(report))
        return status
    return 2


def _diff(options: argparse.Namespace) -> tuple[int, str]:
    saved = os.path.isfile(options.subject) and not options.subject.endswith(".py")
    checker = Checker(_backend(options.backend), _backend(options.against))
    function = _saved_call(options.subject) if saved else _function(options.subject)
    if not saved:
        check_writable([options.save])
    found, name = checker.run(function), checker.backend.name
    if not checker.count:
        raise UsageError(f"{options.subject} called no kernel of {name}, so nothing was compared.")
    if found is None:
        return (
            0,
            f"PASSED on {name}: no call of a kernel left its bound ({checker.count:,} compared)",
        )
    report = f"FAILED on {name}: {found.operation}, at call {checker.count:,} of a kernel\n"
    if saved:
        return 1, report + found.message
    with writing(options.save):
        found.save(options.save)
    words = ["refnn", "diff", str(options.save), "--backend", options.backend]
    words += ["--against", options.against] if options.against != "reference" else []
    return 1, f"{report}{found}\nRerun: {shlex.join(words)}"


def _backend(name: str) -> Backend:
    with loading(name):
        return get(name)


def _saved_call(path: str) -> Callable[[], object]:
    op, args, params = load_call(path)
    return lambda: op.results(*upload(args, current_backend()), **params)


def _function(name: str) -> Callable[[], object]:
    module_name, _, attribute = name.partition(":")
    if not attribute or not all(map(str.isidentifier, module_name.removesuffix(".py").split("."))):
        raise UsageError(
            f"{name!r} is neither module:function, as in model:main, nor a saved call."
        )
    try:
        module = pkgutil.resolve_name(f"{module_name.removesuffix('.py')}:")
    except ImportError as error:
        raise UsageError(f"Can't import {module_name}: {error}.") from error
    function: Callable[[], object] | None = getattr(module, attribute, None)
    if not callable(function):
        names = [name for name, x in vars(module).items() if inspect.isfunction(x)]
        hint = f"{suggestion(attribute, names)} It has: {', '.join(names) or 'none'}."
        raise UsageError(f"{module_name} has no function {attribute!r}.{hint}")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UsageError(
            f"{name} must take no arguments. Wrap it in a function that makes its inputs."
        ) from error
    return function
