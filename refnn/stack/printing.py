"""How a layer prints. Names are users' text, so control codes in them are spelled out."""
# mypy: disable-error-code="misc"

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from refnn.core.errors import printable

if TYPE_CHECKING:
    from refnn.stack.base import Layer


class Printable:
    """The part of `Layer` that names it."""

    @property
    def name(self: Layer) -> str:
        """The name that printing and errors show."""
        return self._name

    def __repr__(self: Layer) -> str:
        shown = self.sublayers if self._sublayers_to_print is None else self._sublayers_to_print
        texts = [
            x.__repr__() if isinstance(x, Printable) else printable_lines(str(x)) for x in shown
        ]
        lines = "\n".join(filter(None, texts))  # a layer with no name is invisible
        heading = printable(self.name) + self._arity_suffix()
        return f"{heading}[\n{textwrap.indent(lines, '  ')}\n]" if lines else heading

    def _shown(self: Layer) -> str:
        return printable(self.name or type(self).__name__.lstrip("_"))

    def _heading(self: Layer) -> str:
        return self._shown() + self._arity_suffix()

    def _arity_suffix(self: Layer) -> str:
        counts = ("in", self.n_in), ("out", self.n_out)
        return "".join(f"_{word}{n}" for word, n in counts if n != 1)


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))
