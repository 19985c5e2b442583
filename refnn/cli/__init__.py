"""The `refnn` command. Each subcommand is a module of this package with a `main(options)`."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from refnn.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe may not take Unicode
    try:
        # Imported only now, so that --help doesn't wait for pytest.
        status: int = import_module(f"refnn.cli.{options.command}").main(options)
    except KeyboardInterrupt:
        print("refnn: interrupted", file=sys.stderr)
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="refnn",
        description="An executable specification of how neural-network frameworks behave.",
    )
    parser.add_argument("--version", action="version", version=f"refnn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the versions and the backends")

    conform = commands.add_parser(
        "conform",
        help="check backends against the spec",
        description="Check backends against the spec.",
        epilog="Exit status: 0 if all passed; 1 if a case failed; 2 for wrong usage, a named "
        "backend that can't run, or no case selected.",
    )
    conform.add_argument(
        "--backend",
        action="append",
        metavar="NAME",
        help="a backend's name, or module:attribute; may be repeated (default: all that can run)",
    )
    conform.add_argument(
        "-k",
        default="",
        metavar="TEXT",
        help="a case's id, a clause's id, or an expression such as 'tanh and not float16'",
    )
    conform.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seed of the random inputs (default: 0)"
    )
    conform.add_argument(
        "--strict",
        action="store_true",
        help="fail if a primitive has no kernel (always so for the built-in backends)",
    )
    conform.add_argument("--json", type=Path, metavar="FILE", help="write a JSON report")
    conform.add_argument("--junit", type=Path, metavar="FILE", help="write a JUnit XML report")
    return parser
