"""What the conformance commands share: the seed, where to save what they find, and how to fail."""

import argparse
import faulthandler
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from refnn.backends import BackendUnavailableError
from refnn.conformance.runner.checking.diagnosis import FOLDER
from refnn.conformance.runner.errors import UsageError
from refnn.conformance.runner.report import Report
from refnn.conformance.runner.results import printable

Main = Callable[[argparse.Namespace], int]


def refusing(main: Main) -> Main:
    """Where a run can't be made, have a command print why, and return 2."""

    def command(options: argparse.Namespace) -> int:
        try:
            return main(options)
        except (UsageError, BackendUnavailableError) as error:
            print(printable(f"refnn {options.command}: {error}"), file=sys.stderr)
            return 2

    return command


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Leave a traceback on stderr if the code of this name raises, or a kernel crashes."""
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    try:
        yield
    except (UsageError, BackendUnavailableError, BrokenPipeError):
        raise
    except Exception as error:
        print(printable(traceback.format_exc()), file=sys.stderr)
        raise UsageError(f"{name} raised the error above.") from error


def add_seed_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seed of the random inputs (default: 0)"
    )


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--save",
        default=FOLDER,
        metavar="DIR",
        help="where to save the shrunk calls that fail (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write a JSON report")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write a JUnit XML report")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a report as a web page")


def report_files(options: argparse.Namespace) -> list[tuple[Path, Callable[[Report], str]]]:
    """List the reports that were asked for, each with what renders it."""
    formats = [(options.json, Report.to_json), (options.junit, Report.to_junit)]
    formats += [(options.html, Report.to_html)]
    return [(path, render) for path, render in formats if path]
