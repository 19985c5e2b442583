"""`eval_summary` lists the calls of modules and stack layers, with what each one holds.

It runs the model without data, so a model too large for the machine can be summarized.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from refnn import tree
from refnn.core.array import Array, Mutable, as_array
from refnn.core.dtypes import DType
from refnn.core.typing import Function, PyTree
from refnn.debug.abstract import as_function, spec, trace_arrays
from refnn.debug.call_tree import Event, recording
from refnn.debug.inspection import layer_step
from refnn.modules import hooks
from refnn.modules.bundles import flatten
from refnn.modules.context import Context
from refnn.modules.module import Module
from refnn.modules.pairs import Transformed
from refnn.modules.transform import TransformedWithState, transform_with_state
from refnn.random.keys import PRNGKey
from refnn.stack.base import Layer
from refnn.transforms.abstract import ShapeDtypeStruct
from refnn.tree.containers import path_name

Model = Function | Transformed | TransformedWithState | Layer
Entries = dict[str, PyTree]  # parameters or state, by full name

_PARAMS = (hooks.PARAMETER_GETTERS.name,)
_STATE = (hooks.STATE_GETTERS.name, hooks.STATE_SETTERS.name)


class ModuleDetails(NamedTuple):
    """A method of a module, or `forward` of a stack layer, with all that it and those in it hold.

    `params` and `state` are by full name, and `bits` is the width at which each parameter is read:
    its quantizer's precision, or else that of its dtype.
    """

    module: Module | Layer | None
    method_name: str
    name: str
    params: Mapping[str, ShapeDtypeStruct]
    state: Mapping[str, PyTree]
    bits: Mapping[str, int]


class MethodInvocation(NamedTuple):
    """One call. `call_stack` goes from this call outward."""

    module_details: ModuleDetails
    args_spec: tuple[PyTree, ...]
    kwargs_spec: dict[str, PyTree]
    output_spec: PyTree
    call_stack: tuple[ModuleDetails, ...]


def eval_summary(f: Model) -> Callable[..., list[MethodInvocation]]:
    """Return a function that takes a model's inputs, and lists the calls that the model makes.

    `f` is a function that builds and calls modules, its transformed pair, either function of that
    pair, or a stack layer. Arrays appear as `ShapeDtypeStruct`s, and may be passed as such.

    >>> import refnn as hk
    >>> calls = eval_summary(lambda x: hk.nets.MLP([3, 2])(x))(jnp.ones((4, 5)))
    >>> [(call.module_details.name, call.output_spec.shape) for call in calls]
    [('mlp', (4, 2)), ('mlp/~/linear_0', (4, 3)), ('mlp/~/linear_1', (4, 2))]
    """
    summary = summarize(f)
    return lambda *args, **kwargs: summary(*args, **kwargs).calls


class Summary(NamedTuple):
    calls: list[MethodInvocation]
    whole: ModuleDetails  # all that the model holds, whether or not in a module


def summarize(f: Model) -> Callable[..., Summary]:
    """Like `eval_summary`, with the totals."""
    model = _model_of(f)

    def summary(*args: PyTree, **kwargs: PyTree) -> Summary:
        if isinstance(model, Layer):
            return _Reader().of_layer(model, *args, **kwargs)
        try:
            inspect.signature(model).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"A summary takes the model's own arguments, without params, state or rng: {error}."
            ) from None
        return _Reader().of_modules(model, args, kwargs)

    return summary


def _model_of(f: Model) -> Function:
    """Look through `jit` and its kin for a transformed function, and return what it was made of."""
    pure: Any = f.init if isinstance(f, tuple) and hasattr(f, "init") else f
    model: Function = getattr(inspect.unwrap(pure), "original", pure)
    if not callable(model):
        raise TypeError(
            "A summary is of a function that calls modules, a transformed one, or a stack layer, "
            f"not of a {type(f).__name__}."
        )
    return model


class _Reader:
    """Runs a model once, and reads the calls out of its call tree."""

    def __init__(self) -> None:
        self._names: dict[Layer, str] = {}
        self._bits: dict[int, int] = {}  # by the id of a stored array that a quantizer has read
        self._stores = functools.cache(_stores)  # every module asks for those of its context

    def of_layer(self, layer: Layer, inputs: PyTree) -> Summary:
        function, given = as_function(layer, inputs)
        with recording() as root:
            trace_arrays(lambda given: function(**given), given)
        calls = self._calls(root)
        return Summary(calls, calls[0].module_details if calls else self._details({}, {}))

    def of_modules(self, f: Function, args: PyTree, kwargs: PyTree) -> Summary:
        """It is `apply` that is watched, since `init` runs loops and lifted functions twice."""
        model, runs = transform_with_state(f), []

        def run(given: PyTree) -> None:
            args, kwargs = (PRNGKey(0), *given[0]), given[1]
            params, state = model.init(*args, **kwargs)
            with recording() as root:
                model.apply(params, state, *args, **kwargs)
            runs.append((root, flatten(params), flatten(state)))

        trace_arrays(run, (args, kwargs))
        ((root, params, state),) = runs
        self._note_stacked_bits(root, params)
        return Summary(self._calls(root), self._details(params, state))

    def _note_stacked_bits(self, root: Event, params: Entries) -> None:
        """A `layer_stack` reads its parameters a row at a time, under shorter names."""
        read = {id(event.args[0]) for event in _events(root, _PARAMS)}
        unread = {name: x for name, x in params.items() if id(x) not in read}
        for event, precision in _quantized_reads(root):
            rows = f"/{event.subject.full_name}"
            self._bits |= {id(x): precision for name, x in unread.items() if name.endswith(rows)}

    def _calls(self, root: Event) -> list[MethodInvocation]:
        self._name_layers(root, None, "")
        self._bits |= {id(read.args[0]): precision for read, precision in _quantized_reads(root)}
        return list(self._calls_within(root, ()))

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
        self, outer: Event, stack: tuple[ModuleDetails, ...]
    ) -> Iterator[MethodInvocation]:
        for event in _real(outer.children):
            if event.kind == "layer":
                details, args = self._layer_details(event), event.args[:1]
            elif _is_method(event):
                details, args = self._module_details(event), event.args
            else:
                yield from self._calls_within(event, stack)
                continue
            result = event.result[0] if event.kind == "layer" else event.result
            args, kwargs, output = _specs((args, event.kwargs, result))
            yield MethodInvocation(details, args, kwargs, output, (details, *stack))
            yield from self._calls_within(event, (details, *stack))

    def _module_details(self, call: Event) -> ModuleDetails:
        """A module holds what is filed under its path, and whatever else of its context it uses."""
        module, prefix = call.subject.module, f"{call.subject.module.module_name}/"

        def share(store: Entries, kinds: tuple[str, ...]) -> Entries:
            used = {e.subject.full_name for e in _events(call, kinds) if e.context is call.context}
            return {name: x for name, x in store.items() if name.startswith(prefix) or name in used}

        params, state = map(share, self._stores(call.context), (_PARAMS, _STATE))
        return self._details(params, state, module, call.subject.method_name, module.module_name)

    def _layer_details(self, call: Event) -> ModuleDetails:
        first_uses = {event.subject: event for event in reversed(_events(call, ("layer",)))}
        held = {self._names[x]: _own_values(event) for x, event in reversed(first_uses.items())}
        weights, state = (_leaves({name: own[i] for name, own in held.items()}) for i in (0, 1))
        return self._details(weights, state, call.subject, "forward", self._names[call.subject])

    def _details(
        self,
        params: Entries,
        state: PyTree,
        module: Module | Layer | None = None,
        method: str = "",
        name: str = "",
    ) -> ModuleDetails:
        params = {key: x if isinstance(x, Mutable) else as_array(x) for key, x in params.items()}
        shapes = {key: ShapeDtypeStruct(x.shape, _stored_dtype(x)) for key, x in params.items()}
        bits = {
            key: self._bits.get(id(x))
            or getattr(x, "precision", 0)
            or 8 * shapes[key].dtype.itemsize
            for key, x in params.items()
        }
        return ModuleDetails(module, method, name, shapes, _specs(state), bits)


def _own_values(call: Event) -> tuple[PyTree, PyTree]:
    """The weights and state that a stack layer was called with, less those of its sublayers."""
    layer, (_, weights, state, _) = call.subject, call.args
    if not layer.sublayers:
        return weights, state
    own = [x for owner, x in zip(layer._holders_of("state"), state) if owner not in layer.sublayers]
    return (), own[0] if own else ()


def _real(events: list[Event]) -> list[Event]:
    return [event for event in events if not event.for_shapes]


def _events(outer: Event, kinds: tuple[str, ...]) -> list[Event]:
    return _real([event for event in outer.walk() if event.kind in kinds])


def _stores(context: Context) -> tuple[Entries, Entries]:
    return flatten(context.collect_params()), flatten(context.collect_state())


def _quantized_reads(root: Event) -> Iterator[tuple[Event, int]]:
    """Yield each read of a parameter that is quantized, and to how many bits."""
    for read in _events(root, _PARAMS):
        for quantizer in _events(read, ("quantizer",)):
            if precision := getattr(quantizer.subject, "precision", None):
                yield read, precision


def _is_method(event: Event) -> bool:
    return event.kind == hooks.METHOD_INTERCEPTORS.name and event.subject.method_name != "__init__"


def _leaves(values: PyTree) -> Entries:
    leaves, structure = tree.flatten(values)
    return dict(zip(map(path_name, structure.paths()), leaves))


def _stored_dtype(x: Array | Mutable) -> DType:
    return x.cells[0].value.dtype if isinstance(x, Mutable) else x.dtype


def _specs(values: PyTree) -> PyTree:
    return tree.map(spec, values)
