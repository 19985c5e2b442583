"""`refnn info` says what is installed, and what each backend can do on this machine."""

import argparse
import os

from rich import box
from rich.console import Console
from rich.table import Table

from refnn import backends
from refnn.conformance.runner.report import versions
from refnn.conformance.runner.results import printable
from refnn.ops import catalog


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def main(options: argparse.Namespace) -> int:
    """Print the versions and a table of the backends."""
    console = Console(markup=False, highlight=False, emoji=False)
    for name, version in versions().items():
        console.print(f"{name} {version}")
    default = os.environ.get("REFNN_BACKEND", "").strip() or "cpu"
    table = Table("Backend", "Primitives", "Fused", "Description", box=box.SIMPLE_HEAD)
    for name in dict.fromkeys([*backends.names(), default]):
        label = f"{name} (default)" if name == default else name
        table.add_row(*map(printable, [label, *_abilities(name)]))
    console.print(table)
    console.print("Primitives: those with a kernel. Fused: composites with a kernel of their own.")
    return 0


def _abilities(name: str) -> tuple[str, str, str]:
    try:
        backend = backends.get(name)
    except (backends.BackendUnavailableError, ValueError) as error:
        return "-", "-", f"Can't run here: {error}"
    primitives = [op for op, operation in catalog().items() if operation.definition is None]
    composites = [op for op in catalog() if op not in primitives]

    def covered(ops: list[str]) -> str:
        return f"{sum(backend.kernel(op) is not None for op in ops)}/{len(ops)}"

    return covered(primitives), covered(composites), backend.describe()
