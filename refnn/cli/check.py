"""`refnn check` holds one function of the user's to one operation, and shows what is wrong."""

import argparse
import ast

from refnn.cli.paths import check_writable, search_here, write
from refnn.cli.reports import (
    add_report_options,
    add_seed_option,
    refusing,
    report_files,
    users_code,
)
from refnn.conformance.runner.checking.frameworks import FRAMEWORKS
from refnn.conformance.runner.checking.session import check


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if it passed; 1 if a call failed, or the function declined them all; 2 for "
        "wrong usage."
    )
    parser.add_argument("op", metavar="OP", help="an operation's name, such as matmul or attention")
    parser.add_argument(
        "function",
        metavar="module:function",
        help="it takes the operation's arguments, and returns its result. The module may be a file",
    )
    parser.add_argument(
        "--arrays",
        default="numpy",
        metavar="NAME",
        help=f"whose arrays it takes: {', '.join(FRAMEWORKS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--dtypes",
        "--dtype",
        action="extend",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="the dtypes to try, such as float32,bfloat16 (default: all of the operation's)",
    )
    parser.add_argument(
        "--option",
        action="append",
        type=_option,
        default=[],
        metavar="NAME=VALUE",
        help="give every call this option, such as causal=True; may be repeated",
    )
    parser.add_argument("--tf32", action="store_true", help="float32 products may use TF32")
    parser.add_argument(
        "--no-gradient", dest="gradient", action="store_false", help="check only the result"
    )
    parser.add_argument("-k", default="", metavar="TEXT", help="only the cases whose id has this")
    add_seed_option(parser)
    parser.add_argument("--call", metavar="FILE", help="try only the call that was saved here")
    add_report_options(parser)


@refusing
def main(options: argparse.Namespace) -> int:
    """Return 0 if the function passed, 1 if not, and 2 if the check could not be made."""
    files = report_files(options)
    search_here(options.function)
    check_writable([path for path, _ in files], keep=filter(None, [options.call]))
    with users_code(options.function):  # whose module may raise as it is imported
        report = check(
            options.op,
            options.function,
            options.arrays,
            options.dtypes,
            options=dict(options.option),
            tf32=options.tf32,
            gradient=options.gradient,
            k=options.k,
            seed=options.seed,
            call=options.call,
            save=options.save,
        )
    print(report)
    for path, render in files:
        write(path, render(report))
    return 0 if report.ok else 1


def _option(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write it as NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value  # a word, such as a dtype's name
