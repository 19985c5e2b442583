"""`refnn identify module:function` says which number format a function rounds to."""

import argparse
import sys

import numpy as np

from refnn.cli.formats import show
from refnn.cli.output import fail
from refnn.cli.paths import search_here
from refnn.conformance.runner.checking.loading import load
from refnn.conformance.runner.errors import UsageError
from refnn.core.placement import use_backend
from refnn.formats.identification import Difference, Inquiry


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if a format matches; 1 if none does; 2 if it can't be run."
    parser.add_argument(
        "function",
        metavar="module:function",
        help="takes a float32 NumPy matrix, and returns it quantized and dequantized",
    )


def main(options: argparse.Namespace) -> int:
    """Print the formats that explain the function. If none does, print the nearest and fail."""
    search_here(options.function)
    try:
        with use_backend("cpu"):  # the formats need no device, whatever REFNN_BACKEND says
            inquiry = Inquiry(load(options.function))
            difference = None if inquiry.matches else inquiry.nearest()
    except UsageError as error:
        return fail("identify", error)
    except Exception as error:  # the user's function may raise anything
        return fail("identify", f"{options.function} failed: {type(error).__name__}: {error}")
    if difference:
        _show_difference(difference)
        return 1
    for format in inquiry.matches:
        show(format, brief=True)
    return 0


def _show_difference(found: Difference) -> None:
    print(f"No format matches. The nearest is {found.format},")
    print(f"which differs on {100 * found.share:.3g}% of the numbers tried. On this input:")
    most = sys.maxsize if len(found.input) == 1 else 0
    with np.printoptions(threshold=most, formatter={"float_kind": str}):  # digits enough to copy
        print(" ", np.array2string(found.input, separator=", ", prefix="  "))
    x, actual, expected = map(np.float32, [found.input[found.where], found.actual, found.expected])
    print(f"at {list(found.where)} the function rounds {x!s} to {actual!s}, ", end="")
    print(f"and the format to {expected!s}.")
