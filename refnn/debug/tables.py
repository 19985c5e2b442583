"""`tabulate` sets a summary in a table."""

import html
import io
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text as Literal

from refnn.core.errors import printable
from refnn.core.typing import PyTree
from refnn.debug.formatting import Text, arguments, describe
from refnn.debug.summary import MethodInvocation, Model, ModuleDetails, summarize
from refnn.stack.base import Layer

Lines = list[str]


def _module(call: MethodInvocation) -> Lines:
    module, method, name, *_ = call.module_details
    indent = "  " * (len(call.call_stack) - 1)
    if isinstance(module, Layer):
        return [indent + name.rpartition("/")[2]]
    return [f"{indent}{name} ({type(module).__name__}{f'.{method}' * (method != '__call__')})"]


def _config(call: MethodInvocation) -> Lines:
    module = call.module_details.module
    return [module._heading()] if isinstance(module, Layer) else repr(module).splitlines()


def _owned(call: MethodInvocation) -> Lines:
    module, _, name, params, *_ = call.module_details
    own = {key.removeprefix(name)[1:] or "weights": x for key, x in params.items()}
    if not isinstance(module, Layer):
        own = {key: x for key, x in own.items() if f"{name}/{key}" in params and "/" not in key}
    elif module.sublayers:
        own = {}
    return [f"{key}: {describe(x)}" for key, x in own.items()]


def _count(details: ModuleDetails) -> int:
    return sum(x.size for x in details.params.values())


def _bytes(details: ModuleDetails) -> int:
    return sum(-(-x.size * details.bits[key] // 8) for key, x in details.params.items())


def _widths(details: ModuleDetails) -> str:
    return ", ".join(map(str, sorted(set(details.bits.values()))))


COLUMNS: dict[str, tuple[str, Callable[[MethodInvocation], Lines]]] = {
    "module": ("Module", _module),
    "config": ("Config", _config),
    "owned_params": ("Own parameters", _owned),
    "input": ("Input", lambda call: arguments(call.args_spec, call.kwargs_spec)),
    "output": ("Output", lambda call: [describe(call.output_spec)]),
    "params_size": ("Count", lambda call: [f"{_count(call.module_details):,}"]),
    "params_bits": ("Bits", lambda call: [_widths(call.module_details)]),
    "params_bytes": ("Bytes", lambda call: [f"{_bytes(call.module_details):,}"]),
}
FILTERS: dict[str, Callable[[MethodInvocation], bool]] = {
    "has_output": lambda call: call.output_spec is not None,
    "has_params": lambda call: bool(call.module_details.params),
}
_DEFAULT = tuple(name for name in COLUMNS if name != "config")


class _Table(Text):
    html: str

    def _repr_html_(self) -> str:
        return self.html


def tabulate(
    f: Model,
    *,
    columns: Sequence[str] | None = _DEFAULT,
    filters: Sequence[str] | None = ("has_output",),
) -> Callable[..., str]:
    """Return a function that takes a model's inputs, and gives a table of its calls.

    `f` is as for `eval_summary`. A row counts the parameters of a module and of all within it. Bits
    are the widths at which they are read, and bytes what they take at those widths. `columns` may
    also name "config", and `filters` "has_params". An unknown name raises ValueError.

    >>> import refnn as hk
    >>> table = tabulate(lambda x: hk.Linear(2)(x), columns=["module", "output", "params_size"])
    >>> table(jnp.ones((4, 5)))
    Module            Output         Count
    ──────────────────────────────────────
    linear (Linear)   float32[4,2]      12
    ──────────────────────────────────────
    12 parameters in 48 bytes
    """
    names = _known("column", _DEFAULT if columns is None else columns, COLUMNS)
    tests = [FILTERS[name] for name in _known("filter", filters or (), FILTERS)]
    summary = summarize(f)

    def table(*args: PyTree, **kwargs: PyTree) -> str:
        calls, whole = summary(*args, **kwargs)
        rows = [
            ["\n".join(map(printable, COLUMNS[name][1](call))) for name in names]
            for call in calls
            if all(test(call) for test in tests)
        ]
        total = _total(whole)
        result = _Table(_as_text(names, rows, total))
        result.html = _as_html(names, rows, total)
        return result

    return table


def _known(what: str, names: Sequence[str], known: Iterable[str]) -> Sequence[str]:
    if isinstance(names, str) or not set(names) <= set(known):
        raise ValueError(f"The {what}s are a list of any of {', '.join(known)}, not {names!r}.")
    return names


def _total(whole: ModuleDetails) -> str:
    stored = sum(x.size * x.dtype.itemsize for x in whole.params.values())
    packed = f", or {_bytes(whole):,} at their bits" if _bytes(whole) != stored else ""
    return f"{_count(whole):,} parameters in {stored:,} bytes{packed}"


def _side(column: str) -> JustifyMethod:
    return "right" if column.startswith("params_") else "left"


def _as_text(names: Sequence[str], rows: list[list[str]], total: str) -> str:
    heads = [Column(COLUMNS[name][0], justify=_side(name), no_wrap=True) for name in names]
    table = Table(*heads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(Literal, row))
    page = io.StringIO()
    Console(file=page, width=10_000, color_system=None, force_jupyter=False).print(table)
    lines = [line.rstrip() for line in page.getvalue().splitlines()]
    return "\n".join([*lines, *lines[1:2], total])


def _as_html(names: Sequence[str], rows: list[list[str]], total: str) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        styles = [f'style="text-align: {_side(name)}; white-space: pre"' for name in names]
        inside = [f"<{tag} {s}>{html.escape(cell)}</{tag}>" for s, cell in zip(styles, cells)]
        return f"<tr>{''.join(inside)}</tr>"

    head = line("th", [COLUMNS[name][0] for name in names])
    body = "".join(line("td", row) for row in rows)
    caption = f'<caption style="caption-side: bottom">{total}</caption>'
    return f"<table>{caption}<thead>{head}</thead><tbody>{body}</tbody></table>"
