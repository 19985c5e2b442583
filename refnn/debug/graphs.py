"""`to_dot` draws a traced program, with a box around the operations of each module or layer."""

import dataclasses
import inspect
import itertools
import shutil
import subprocess
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence

from refnn import tree
from refnn.backends.program import Program
from refnn.core.array import Array
from refnn.core.errors import printable
from refnn.core.identities import alias
from refnn.core.interpreter import Params
from refnn.core.typing import Function, PyTree
from refnn.debug.abstract import as_function, trace_arrays
from refnn.debug.formatting import Text
from refnn.debug.inspection import following_paths
from refnn.stack.base import Layer
from refnn.transforms.callback import Control
from refnn.transforms.remat import barrier, remat_call
from refnn.transforms.trace import Closure
from refnn.tree.containers import path_name

_INPUT = 'shape=ellipse, fillcolor="#dbeafe"'
_OUTPUT = 'shape=ellipse, fillcolor="#dcfce7"'
_FORWARD, _BACKWARD = 'fillcolor="#ffffff"', 'fillcolor="#fee2e2"'
_BACK_EDGE = "style=dashed, constraint=false"
_HEADER = [
    "newrank=true",  # or boxes would bend the order of their operations
    'graph [fontname="Helvetica", fontsize=11, labeljust=l, style=rounded, color="#9ca3af"]',
    'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", margin=0.06]',
    'edge [fontname="Helvetica", fontsize=9, color="#6b7280", arrowsize=0.7]',
]


class _Dot(Text):
    """A notebook shows the picture if Graphviz is installed, and otherwise the text."""

    def _repr_html_(self) -> None:
        return None

    def _repr_svg_(self) -> str | None:
        if (program := shutil.which("dot")) is None:
            return None
        drawn = subprocess.run(
            [program, "-Tsvg"], input=self, capture_output=True, encoding="utf-8"
        )
        return drawn.stdout or None


def to_dot(fun: Function) -> Callable[..., str]:
    """Return a function that takes `fun`'s arguments, and gives its graph in Graphviz's language.

    `fun` is a pure function, such as `apply` or its gradient, or a stack layer. It is only traced.
    Inputs are blue, outputs green, and the operations of a backward pass red.

    >>> import refnn as hk
    >>> model = hk.transform(lambda x: hk.Linear(2)(x))
    >>> params = model.init(hk.random.PRNGKey(0), jnp.ones((1, 3)))
    >>> 'label="matmul"' in to_dot(model.apply)(params, None, jnp.ones((1, 3)))
    True
    """
    if not callable(fun):
        raise TypeError(
            f"to_dot takes a function or a stack layer, not a {type(fun).__name__}. For a "
            "transformed pair, pass its `apply`."
        )

    def drawn(*args: PyTree, **kwargs: PyTree) -> str:
        function = fun
        if isinstance(fun, Layer):
            (function, kwargs), args = as_function(fun, *args, **kwargs), ()
        named = OrderedDict(zip(_names(function, len(args), kwargs), args)) | kwargs

        def of_named(values: dict[str, PyTree]) -> PyTree:
            positional = list(values.values())[: len(args)]
            return function(*positional, **{key: values[key] for key in kwargs})

        with following_paths():
            closure, paths = trace_arrays(of_named, named)
        return _Dot("\n".join(_Graph().of(closure, list(map(path_name, paths)))))

    return drawn


def _names(function: Function, count: int, keywords: Container[str]) -> list[str]:
    """Name each positional argument after its parameter, if it has one of its own."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        parameters = {}.values()
    known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = dict(enumerate(name for name in known if name not in keywords))
    return [names.get(i, f"argument {i}") for i in range(count)]


@dataclasses.dataclass
class _Box:
    nodes: list[str] = dataclasses.field(default_factory=list)
    boxes: dict[str, "_Box"] = dataclasses.field(default_factory=dict)

    def at(self, path: str) -> "_Box":
        box = self
        for step in path.split("/"):
            if step and not step.startswith("~"):
                box = box.boxes.setdefault(step, _Box())
        return box


@dataclasses.dataclass
class _Source:
    """Where a value comes from. An input is drawn in the box that first uses it, if any does."""

    label: str = ""
    node: str | None = None
    is_number: bool = False  # then it is written in the nodes that use it


class _Graph:
    def __init__(self) -> None:
        self._root, self._edges = _Box(), list[str]()
        self._ids = itertools.count()

    def of(self, closure: Closure, labels: list[str]) -> list[str]:
        cells = [cell.name for cell, held in closure.reads.items() for _ in held.types]
        inputs = [*map(_Source, labels), *map(_constant, closure.captured), *map(_Source, cells)]
        names = [
            "/".join(filter(None, ["output", path_name(path)]))
            for path in closure.result.structure.paths()
        ]
        names += [f"new {cell.name}" for cell, held in closure.writes.items() for _ in held.types]
        program = closure.program
        for name, source, kind in zip(names, self._draw(program, inputs), program.output_types):
            self._connect(source, self._node(self._root, name, _OUTPUT), str(kind), self._root)
        body = [*_HEADER, *self._lines(self._root), *self._edges]
        return ["digraph {", *(f"  {line}" for line in body), "}"]

    def _draw(self, program: Program, inputs: Sequence[_Source]) -> list[_Source]:
        sources = dict(zip(program.inputs, inputs, strict=True))
        for op, params, arguments, results, site, _ in program.pruned().equations:
            given = [sources[i] for i in arguments]
            if op in (alias, barrier):
                made = given
            elif op is remat_call:
                made = self._draw(params["body"], given)
            else:
                box = self._root.at(f"backward/{site.path}" if site.backward else site.path)
                numbers = [x.label for x in given if x.is_number and not _bodies(params)]
                label = " ".join([op.name, *numbers])
                node = self._node(box, label, _BACKWARD if site.backward else _FORWARD)
                for i, source in zip(arguments, given):
                    if not source.is_number:
                        self._connect(source, node, str(program.types[i]), box)
                for body in _bodies(params) if isinstance(op, Control) else ():
                    self._draw_body(body, node)
                made = [_Source(node=node)] * len(results)
            sources.update(zip(results, made))
        return [sources[i] for i in program.outputs]

    def _draw_body(self, body: Program, owner: str) -> None:
        """A loop or a branch feeds its body, and takes its results back along dashed edges."""
        start = _Source(node=owner)
        for source, kind in zip(self._draw(body, [start] * len(body.inputs)), body.output_types):
            if source is not start:
                self._connect(source, owner, str(kind), self._root, _BACK_EDGE)

    def _node(self, box: _Box, label: str, style: str) -> str:
        name = f"n{next(self._ids)}"
        box.nodes.append(f"{name} [label={_quoted(label)}, {style}]")
        return name

    def _connect(self, source: _Source, target: str, label: str, box: _Box, *style: str) -> None:
        source.node = source.node or self._node(box, source.label, _INPUT)
        attributes = ", ".join([f"label={_quoted(f' {label}')}", *style])
        self._edges.append(f"{source.node} -> {target} [{attributes}]")

    def _lines(self, box: _Box) -> Iterator[str]:
        yield from box.nodes
        for label, inner in box.boxes.items():
            yield f"subgraph cluster_{next(self._ids)} {{"
            yield f"  label={_quoted(label)}"
            yield from (f"  {line}" for line in self._lines(inner))
            yield "}"


def _bodies(params: Params) -> list[Program]:
    return [x for x in tree.leaves({**params, "shortcut": None}) if isinstance(x, Program)]


def _constant(x: Array) -> _Source:
    return _Source("constant") if x.shape or x.traced else _Source(f"{x.item():g}", is_number=True)


def _quoted(text: str) -> str:
    """Graphviz reads escapes such as \\N in a label, and entities such as &lt; too."""
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    return '"' + printable(text).translate(str.maketrans(escapes)) + '"'
