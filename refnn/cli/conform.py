"""`refnn conform` runs the cases under a progress bar, then writes and shows the report."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console

from refnn.backends import BackendUnavailableError
from refnn.cli.display import show_report
from refnn.conformance.report import Report, Result, printable
from refnn.conformance.runner import Progress, UsageError, run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if all passed; 1 if a case failed; 2 for wrong usage, a named "
        "backend that can't run, or no case selected."
    )
    parser.add_argument(
        "--backend",
        action="append",
        metavar="NAME",
        help="a backend's name, or module:attribute; may be repeated (default: all that can run)",
    )
    parser.add_argument(
        "-k",
        default="",
        metavar="TEXT",
        help="a case's id, a clause's id, or an expression such as 'tanh and not float16'",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seed of the random inputs (default: 0)"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="fail if a primitive has no kernel (always so for the built-in backends)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write a JSON report")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write a JUnit XML report")


def main(options: argparse.Namespace) -> int:
    """Return 0 if all passed, 1 if a case failed, and 2 if the run could not be made."""
    # The file is given outright, since the runner redirects sys.stdout while the cases run.
    console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False)
    formats = [(options.json, Report.to_json), (options.junit, Report.to_junit)]
    files = [(path, render) for path, render in formats if path]
    if any(":" in backend for backend in options.backend or ()):
        sys.path.append(os.getcwd())  # a backend in the making is usually a file right here
    try:
        _check_writable([path for path, _ in files])
        with _progress_bars(console) as advance:
            report = run(
                options.backend,
                k=options.k,
                seed=options.seed,
                strict=options.strict,
                progress=advance,
            )
        try:
            for path, render in files:
                _write(path, render(report))
        finally:
            show_report(console, report)
    except (UsageError, BackendUnavailableError) as error:
        print(f"refnn conform: {printable(str(error))}", file=sys.stderr)
        return 2
    return 0 if report.ok else 1


@contextmanager
def _progress_bars(console: Console) -> Iterator[Progress]:
    """A bar for each backend. Into a pipe, only their last state is printed."""
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def advance(result: Result, total: int) -> None:
        if result.target not in tasks:
            bars.start()
            tasks[result.target] = bars.add_task(printable(result.target), total=total)
        bars.advance(tasks[result.target])

    try:
        yield advance
    finally:
        if tasks:
            bars.stop()


def _check_writable(paths: list[Path]) -> None:
    """Refuse now what would otherwise be refused after the whole run."""
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise UsageError(f"Two reports can't both go to {paths[0]}. Give each its own file.")
    for path in paths:
        with _writing(path):
            if path.is_dir():
                raise UsageError(f"Can't write a report to {path}: it is a folder. Name a file.")
            if path.exists() and not os.access(path, os.W_OK):
                raise UsageError(f"Can't write a report to {path}: it is read-only.")
            if not _is_stream(path):
                with _draft(path) as draft:
                    draft.touch()


def _write(path: Path, text: str) -> None:
    """Whoever reads `path` sees the old report or the whole of the new one."""
    with _writing(path):
        if _is_stream(path):
            path.write_text(text, encoding="utf-8")
            return
        with _draft(path) as draft:
            draft.write_text(text, encoding="utf-8")
            draft.replace(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    """A pipe or a device is to be written to, not replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """A temporary name in the same folder, since a rename is atomic only within a file system."""
    draft = Path(os.path.realpath(path)).with_name(f".refnn-{os.getpid()}.tmp")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Can't write a report to {path}: {error.strerror}.") from error
