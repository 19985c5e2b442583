"""`eval_summary` lists the calls of modules and stack layers, with what each one holds.

It runs the model on placeholders, so a model too large for the machine can be summarized.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from refnn import tree
from refnn.core.array import Mutable, ShapeDtypeStruct, as_array
from refnn.core.interceptors import Function
from refnn.core.watching import watch
from refnn.explaining.history import Event, recording
from refnn.explaining.inspection import layer_step
from refnn.explaining.placeholders import as_function, path_text, spec, trace_arrays
from refnn.modules import hooks
from refnn.modules.transform import transform_with_state
from refnn.random.keys import PRNGKey
from refnn.stack.base import Layer
from refnn.stack.bindings import binding

_PARAMS = (hooks.PARAMETER_GETTERS.name,)
_STATE = (hooks.STATE_GETTERS.name, hooks.STATE_SETTERS.name)


class ModuleDetails(NamedTuple):
    """A method of a module, or `forward` of a stack layer, with all that it and those in it hold.

    `params` and `state` are by full name, and `bits` is the width at which each parameter is read:
    its quantizer's precision, or else that of its dtype.
    """

    module: Any
    method_name: str
    name: str
    params: Mapping[str, ShapeDtypeStruct]
    state: Mapping[str, Any]
    bits: Mapping[str, int]


class MethodInvocation(NamedTuple):
    """One call. `call_stack` goes from this call outward."""

    module_details: ModuleDetails
    args_spec: tuple[Any, ...]
    kwargs_spec: dict[str, Any]
    output_spec: Any
    call_stack: tuple[ModuleDetails, ...]


def eval_summary(f: Any) -> Callable[..., list[MethodInvocation]]:
    """Return a function that takes a model's inputs, and lists the calls that the model makes.

    `f` is a function that builds and calls modules, its transformed pair, either function of that
    pair, or a stack layer. Arrays appear as `ShapeDtypeStruct`s, and may be passed as such.

    >>> import refnn as hk
    >>> calls = eval_summary(lambda x: hk.nets.MLP([3, 2])(x))(jnp.ones((4, 5)))
    >>> [(call.module_details.name, call.output_spec.shape) for call in calls]
    [('mlp', (4, 2)), ('mlp/~/linear_0', (4, 3)), ('mlp/~/linear_1', (4, 2))]
    """
    f = getattr(getattr(f, "init", f), "original", f)
    if not callable(f):
        raise TypeError(
            "A summary is of a function that calls modules, a transformed one, or a stack layer, "
            f"not of a {type(f).__name__}."
        )

    def summary(*args: Any, **kwargs: Any) -> list[MethodInvocation]:
        if isinstance(f, Layer):
            (model, kwargs), args = as_function(f, *args, **kwargs), ()
        else:
            model, args = transform_with_state(f).init, (PRNGKey(0), *args)

        def run(given: Any) -> None:
            model(*given[0], **given[1])

        reader = _Reader()
        with recording() as root, watch(reader.note_holdings):
            trace_arrays(run, (args, kwargs))
        return list(reader.calls(root))

    return summary


class _Reader:
    """Reads the calls out of a history."""

    def __init__(self) -> None:
        self._held: dict[Layer, tuple[Any, Any]] = {}  # each layer's own weights and state
        self._names: dict[Layer, str] = {}
        self._bits: dict[int, int] = {}  # by the id of a stored array that a quantizer has read
        self._events = functools.cache(_events)  # every module asks for those of its context

    def note_holdings(self, function: Function, kind: str, subject: Any) -> Function:
        if kind == "layer":
            cells = binding(subject).cells
            self._held[subject] = cells["weights"].get(), cells["state"].get()
        return function

    def calls(self, root: Event) -> Iterator[MethodInvocation]:
        self._name_layers(root, None, "")
        for read in _events(root, _PARAMS):
            for quantizer in _events(read, ("quantizer",)):
                if precision := getattr(quantizer.subject, "precision", None):
                    self._bits[id(read.args[0])] = precision
        return self._calls_within(root, root, ())

    def _name_layers(self, event: Event, parent: Layer | None, path: str) -> None:
        if event.kind == "layer":
            path = "/".join(filter(None, [path, layer_step(event.subject, parent)]))
            parent = event.subject
            self._names.setdefault(event.subject, path)
        elif event.kind == hooks.METHOD_INTERCEPTORS.name and parent is None:
            path = vars(event.subject.module).get("module_name", path)
        for child in _real(event.children):
            self._name_layers(child, parent, path)

    def _calls_within(
        self, outer: Event, context: Event, stack: tuple[ModuleDetails, ...]
    ) -> Iterator[MethodInvocation]:
        """`context` is the whole run or a layer that is made of modules: one store's extent."""
        for event in _real(outer.children):
            if event.kind == "layer":
                details, args = self._of_layer(event), event.args[1:2]
            elif _is_method(event):
                details, args = self._of_module(event, context), event.args
            else:
                yield from self._calls_within(event, context, stack)
                continue
            args, kwargs, output = _specs((args, event.kwargs, event.result))
            yield MethodInvocation(details, args, kwargs, output, (details, *stack))
            inner = event if event.kind == "layer" else context
            yield from self._calls_within(event, inner, (details, *stack))

    def _of_module(self, call: Event, context: Event) -> ModuleDetails:
        module = call.subject.module

        def entries(kinds: tuple[str, ...]) -> dict[str, Any]:
            prefix = f"{module.module_name}/"
            own = [
                e for e in self._events(context, kinds) if e.subject.full_name.startswith(prefix)
            ]
            return {e.subject.full_name: e.args[0] for e in [*own, *_events(call, kinds)]}

        method = call.subject.method_name
        return self._details(module, method, module.module_name, entries(_PARAMS), entries(_STATE))

    def _of_layer(self, call: Event) -> ModuleDetails:
        layers = [event.subject for event in _events(call, ("layer",))]
        weights, state = (
            _leaves({self._names[x]: self._held[x][i] for x in layers}) for i in (0, 1)
        )
        return self._details(call.subject, "forward", self._names[call.subject], weights, state)

    def _details(
        self, module: Any, method: str, name: str, params: dict[str, Any], state: dict[str, Any]
    ) -> ModuleDetails:
        stored = {key: x for key, x in params.items() if x is not hooks.DO_NOT_STORE}
        params = {key: x if isinstance(x, Mutable) else as_array(x) for key, x in stored.items()}
        shapes = {key: ShapeDtypeStruct(x.shape, _stored_dtype(x)) for key, x in params.items()}
        bits = {
            key: self._bits.get(id(x))
            or getattr(x, "precision", 0)
            or 8 * shapes[key].dtype.itemsize
            for key, x in params.items()
        }
        return ModuleDetails(module, method, name, shapes, _specs(state), bits)


def _real(events: list[Event]) -> list[Event]:
    return [event for event in events if not event.for_shapes]


def _events(outer: Event, kinds: tuple[str, ...]) -> list[Event]:
    return _real([event for event in outer.walk() if event.kind in kinds])


def _is_method(event: Event) -> bool:
    return event.kind == hooks.METHOD_INTERCEPTORS.name and event.subject.method_name != "__init__"


def _leaves(values: Any) -> dict[str, Any]:
    leaves, structure = tree.flatten(values)
    return dict(zip(map(path_text, structure.paths()), leaves))


def _stored_dtype(x: Any) -> Any:
    return x.cells[0].value.dtype if isinstance(x, Mutable) else x.dtype


def _specs(values: Any) -> Any:
    return tree.map(spec, values)
