"""`refnn conform` runs the cases under a progress bar, then writes and shows the report."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console

from refnn.cli.display import show_report
from refnn.cli.paths import check_writable, search_here, write, writing
from refnn.cli.reports import add_report_options, add_seed_option, refusing, report_files
from refnn.conformance.runner.results import Result, printable
from refnn.conformance.runner.session import TIMEOUT, Progress, run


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
        "--adapter",
        metavar="NAME",
        help="a framework to run the semantic cases on: an adapter's name, or module:attribute",
    )
    parser.add_argument(
        "-k",
        default="",
        metavar="TEXT",
        help="a case's id, a clause's id, a pattern with *, or an expression like 'add and int8'",
    )
    add_seed_option(parser)
    parser.add_argument(
        "--thorough",
        action="store_true",
        help="try the operations on many more samples, which takes minutes",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="fail on what is not implemented (always so for reference and cpu)",
    )
    parser.add_argument(
        "--known",
        action="append",
        default=[],
        metavar="FILE",
        help="a TOML file of the cases that are expected to fail; may be repeated",
    )
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="how many processes run the cases; 0 for this one (default: one a core, up to 8)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT,
        metavar="SECONDS",
        help="the time after which a case counts as hung (default: %(default)g)",
    )
    parser.add_argument("-x", "--fail-fast", action="store_true", help="stop at the first failure")
    parser.add_argument(
        "--fail-on-deprecation",
        action="store_true",
        help="let a library's warning of a deprecation fail a case, as other warnings do",
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="in place of the bars, print each failure at once, and a count every ten seconds",
    )
    parser.add_argument(
        "--jsonl", type=Path, metavar="FILE", help="write a line of JSON as each case ends"
    )
    add_report_options(parser)


@refusing
def main(options: argparse.Namespace) -> int:
    """Return 0 if all passed, 1 if a case failed, and 2 if the run could not be made."""
    # The file is given outright, since the runner redirects sys.stdout while the cases run.
    console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False)
    files = report_files(options)
    search_here(options.adapter, *options.backend or ())
    paths = [path for path, _ in files] + ([options.jsonl] if options.jsonl else [])
    check_writable(paths, keep=options.known)
    display = _progress_lines if options.verbose else _progress_bars
    with display(console) as show, _logging(options.jsonl, show) as advance:
        report = run(
            options.backend,
            adapter=options.adapter,
            k=options.k,
            seed=options.seed,
            thorough=options.thorough,
            strict=options.strict,
            known=options.known,
            workers=options.workers,
            timeout=options.timeout,
            fail_fast=options.fail_fast,
            fail_on_deprecation=options.fail_on_deprecation,
            progress=advance,
            save=options.save,
        )
    try:
        for path, render in files:
            write(path, render(report))
    finally:
        show_report(console, report)
    return 0 if report.ok else 1


@contextmanager
def _logging(path: Path | None, show: Progress) -> Iterator[Progress]:
    """Write each result as it comes, so that a run which is cut off leaves what it has found."""
    with ExitStack() as files:
        log = None

        def advance(result: Result, total: int) -> None:
            nonlocal log
            if path:
                with writing(path):  # only now, so that wrong usage leaves an old file alone
                    log = log or files.enter_context(open(path, "wb", buffering=0))
                    log.write(json.dumps(result.record()).encode() + b"\n")
            show(result, total)

        yield advance


@contextmanager
def _progress_lines(console: Console) -> Iterator[Progress]:
    """Lines for a log, where a bar would show nothing until the end."""
    done, failed = Counter[str](), Counter[str]()
    shown = time.monotonic()

    def advance(result: Result, total: int) -> None:
        nonlocal shown
        target = result.target
        done[target] += 1
        if not result.ok:
            failed[target] += 1
            reason = result.message.partition("\n")[0][:200]
            console.print(printable(f"{target}: {result.id}: {reason}"), soft_wrap=True)
        if done[target] == total or time.monotonic() > shown + 10:
            console.print(printable(f"{target}: {done[target]}/{total}, {failed[target]} failed"))
            shown = time.monotonic()

    yield advance


@contextmanager
def _progress_bars(console: Console) -> Iterator[Progress]:
    """A bar for each target. Into a pipe, only their last state is printed."""
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        auto_refresh=False,  # that takes a thread, and the runner forks
        redirect_stdout=False,
        redirect_stderr=False,
    )
    tasks: dict[str, progress.TaskID] = {}
    drawn = 0.0

    def advance(result: Result, total: int) -> None:
        nonlocal drawn
        if result.target not in tasks:
            bars.start()
            tasks[result.target] = bars.add_task(printable(result.target), total=total)
        bars.advance(tasks[result.target])
        if time.monotonic() > drawn + 0.25:
            bars.refresh()
            drawn = time.monotonic()

    try:
        yield advance
    finally:
        if tasks:
            bars.stop()
