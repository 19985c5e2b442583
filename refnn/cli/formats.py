"""`refnn formats [NAME]` prints a number format's range, precision and special values."""

import argparse
import math

from refnn import formats
from refnn.cli.output import fail, print_table
from refnn.core.placement import use_backend
from refnn.formats import Blocked, Codebook, Float, Format, Integer
from refnn.formats.format import Element
from refnn.formats.named import parse

MAX_LISTED_BITS = 4  # a narrower format's numbers fit on a line
_SPECIALS = {
    "ieee": "inf, -inf, NaN, -0",
    "fn": "NaN, -0",
    "fnuz": "NaN",
    "fnu": "NaN; no zero or sign",
    "finite": "-0",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="NAME",
        nargs="?",
        help="such as mxfp4, or a call such as 'Float(3, 2)'. Without one, all are listed",
    )


def main(options: argparse.Namespace) -> int:
    """Print a table of the formats, or all about one."""
    if options.name is None:
        _list()
        return 0
    try:
        format = parse(options.name)
    except ValueError as error:
        return fail("formats", error)
    with use_backend("cpu"):  # a format needs no device, whatever REFNN_BACKEND says
        show(format)
    return 0


def _list() -> None:
    rows = [("Name", "Bits", "Largest", "Smallest", "Precision", "Special values", "Scale")]
    for name in formats.names():
        f = formats.get(name)
        element = _element(f)
        scale = f"{_name(f.scale)}, {_blocks(f)}" if isinstance(f, Blocked) else ""
        limits = f"{element.max:g}", f"{_smallest(element):.3g}"
        rows.append((name, _bits(f), *limits, _precision(element), _specials(element), scale))
    print_table(rows)
    print("\nFor a format with a scale, the range and the precision are its elements'.")


def facts(format: Format, brief: bool = False) -> dict[str, str]:
    """Describe a format. In `brief` that is only what it does, and not its range."""
    element = _element(format)
    found = {"Elements": _name(element), "Rounding": element.rounding, "Overflow": element.overflow}
    if isinstance(format, Blocked):
        found["Scale"] = f"{_name(format.scale)}, {_blocks(format)}"
        found["Scale rule"] = str(format.scale_rule)
        for part, stored in list(format.stored.items())[1:]:
            found[part.replace("_", " ").capitalize()] = _name(stored)
    if brief:
        return found
    found |= {"Bits": _bits(format), "Range": f"{element.min:.9g} to {element.max:.9g}"}
    found["Smallest positive"] = f"{_smallest(element):.9g}"
    if isinstance(element, Float):
        found["Smallest normal"] = f"{2.0**element.min_exponent:.9g}"
        found["Layout"] = (
            f"{element.exponent_bits} bits of exponent with the bias {element.bias}, and "
            f"{element.mantissa_bits} of mantissa"
        )
        found["Epsilon"] = f"{2.0**-element.mantissa_bits:.9g}"
    found |= {"Precision": _precision(element), "Special values": _specials(element)}
    if element.precision <= MAX_LISTED_BITS:
        found["Numbers"] = " ".join(f"{x:g}" for x in element.numbers().tolist())
    return found


def show(format: Format, brief: bool = False) -> None:
    print(format)
    print_table([("", *fact) for fact in facts(format, brief).items()])


def _element(format: Format) -> Element:
    element = format.element if isinstance(format, Blocked) else format
    assert isinstance(element, Element)
    return element


def _name(element: Element) -> str:
    plain = formats.get(element, rounding="nearest_even", overflow="nonfinite")
    if isinstance(plain, Codebook):
        return f"a codebook of {len(plain.values)}"
    named = {formats.get(name): name for name in formats.names()} | {Float(8, 23): "float32"}
    return named.get(plain, repr(plain).removeprefix("formats."))


def _blocks(format: Blocked) -> str:
    if isinstance(format.block, tuple):
        return "one for each {}x{} tile".format(*format.block)
    along = "" if format.axis in (-1, None) else f" along axis {format.axis}"
    if format.block:
        return f"one for each {format.block}{along}"
    return "one in all" if format.axis is None else f"one for each row{along}"


def _bits(format: Format) -> str:
    """For each number, with its share of its block's scales if blocks have a fixed size."""
    if not (isinstance(format, Blocked) and format.block):
        return str(format.precision)
    shared = sum(f.precision for name, f in format.stored.items() if name != "tensor_scale")
    size = math.prod(format.block) if isinstance(format.block, tuple) else format.block
    return f"{format.precision + shared / size:g}"


def _smallest(element: Element) -> float:
    if isinstance(element, Codebook):
        return min((x for x in element.values if x > 0), default=math.nan)
    assert isinstance(element, Float | Integer)
    if isinstance(element, Float):
        return math.ldexp(1, element.min_exponent - element.mantissa_bits)
    return math.ldexp(1, -element.fraction_bits)


def _precision(element: Element) -> str:
    if isinstance(element, Float):
        return f"{element.mantissa_bits + 1} bit{'s' * bool(element.mantissa_bits)}"
    if isinstance(element, Codebook):
        return f"{len(element.values)} levels"
    return f"steps of {_smallest(element):g}"


def _specials(element: Element) -> str:
    return _SPECIALS[element.specials] if isinstance(element, Float) else "none"
