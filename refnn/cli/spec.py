"""`refnn spec` lists the chapters, or shows one, or shows a clause with its cases and source."""

import argparse
import inspect
import os
import textwrap
from collections import defaultdict
from pathlib import Path
from types import CodeType
from typing import cast

import pytest
from rich import box
from rich.console import Console
from rich.markdown import Markdown
from rich.syntax import Syntax
from rich.table import Table

from refnn.cli.reports import refusing
from refnn.conformance.clauses import Clause, chapter_text, chapters, read_clauses
from refnn.conformance.runner.checking.signatures import signature
from refnn.conformance.runner.errors import UsageError, suggestion
from refnn.conformance.runner.sources import implementation
from refnn.conformance.runner.suite import Case, Collection, Suite
from refnn.ops import catalog

MAX_SHOWN, MAX_LISTED = 2, 8  # functions whose code is printed, and that are named


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="CLAUSE",
        help="a clause such as GET-3, an operation such as layer_norm, or a chapter such as GET or "
        "keys (default: list the chapters)",
    )


@refusing
def main(options: argparse.Namespace) -> int:
    """Return 0, or 2 if there is no such clause, operation or chapter."""
    console = Console(markup=False, highlight=False, emoji=False)
    clauses = {clause.id: clause for clause in read_clauses()}
    prefixes = {id.partition("-")[0]: clause.chapter for id, clause in clauses.items()}
    name = (options.name or "").strip()
    chapter = prefixes.get(name.upper(), name.lower())
    if options.name is None:
        console.print(_contents([*clauses.values()]))
    elif name.upper() in clauses:
        _show_clause(console, clauses[name.upper()])
    elif chapter in chapters():
        console.print(Markdown(chapter_text(chapter), hyperlinks=False))
        if name in catalog():
            console.print(f"\nFor the operation {name}: refnn spec {signature(name).clause}")
    elif name in catalog():
        _show_clause(console, clauses[signature(name).clause])
    else:
        siblings = [id for id in clauses if id.partition("-")[0] == name.upper().partition("-")[0]]
        hint = "" if siblings else suggestion(name, [*clauses, *chapters(), *prefixes, *catalog()])
        choices = ", ".join(siblings or chapters())
        message = f"There is no clause, operation or chapter {name!r}.{hint}"
        raise UsageError(f"{message} Choose one of {choices}.")
    return 0


def _contents(clauses: list[Clause]) -> Table:
    table = Table("Chapter", "Title", "Prefix", "Clauses", box=box.SIMPLE_HEAD)
    for name, title in chapters().items():
        ids = [clause.id for clause in clauses if clause.chapter == name]
        table.add_row(name, title, ids[0].partition("-")[0], str(len(ids)))
    return table


def _show_clause(console: Console, clause: Clause) -> None:
    console.print(f"{clause.id}: {clause.title}\n", style="bold")
    console.print(Markdown(clause.text, hyperlinks=False))

    def look_up(suite: Suite) -> tuple[list[Case], list[CodeType]]:
        cases = [case for case in suite.selected if not case.error]
        return cases, implementation(suite, clause, cases)

    cases, functions = Collection(clause.id).use(look_up)
    console.print(f"\nCases ({len(cases)}): refnn conform -k {clause.id}", style="bold")
    families = defaultdict(list)
    for case in cases:
        families[case.id.partition("[")[0]].append(case)
    for name, (first, *others) in families.items():
        path, line, _ = cast(pytest.Item, first.node).reportinfo()
        label = f"{name} ({len(others) + 1} cases)" if others else first.id
        console.print(f"  {label}\n    {_place(path, (line or 0) + 1)}", soft_wrap=True)

    if functions:
        console.print("\nSource", style="bold")
    for rank, code in enumerate(functions[:MAX_LISTED]):
        place = _place(code.co_filename, code.co_firstlineno)
        console.print(f"  {code.co_qualname}  {place}", soft_wrap=True)
        if rank < MAX_SHOWN:
            source = textwrap.indent(textwrap.dedent(inspect.getsource(code)), "    ")
            highlighted = Syntax("", "python", theme="ansi_dark").highlight(f"\n{source}")
            console.print(highlighted, soft_wrap=True)


def _place(file: str | os.PathLike[str], line: int) -> str:
    """In the form that editors and terminals can open."""
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"
