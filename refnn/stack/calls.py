"""Every layer is run by `run`, which checks its inputs and outputs and names it in errors.

Initializing is a run too, on shapes alone. Each layer makes its weights when the run first
reaches it, so a combinator needs only a `forward`, and no layer is traced twice.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from refnn import tree
from refnn.core.array import Array
from refnn.core.interceptors import InterceptorStack
from refnn.core.interpreter import Interpreter, current, interpreter
from refnn.core.scope import Scope
from refnn.random.keys import fold_in
from refnn.stack.bindings import (
    EMPTY_STATE,
    GET_STATE_FROM_CACHE,
    GET_WEIGHTS_FROM_CACHE,
    LazyKey,
    binding,
    bound,
    first_uses,
    gather,
    store,
)
from refnn.stack.errors import LayerError, Step, StructureError, describe_stack
from refnn.stack.shapes import Stack, as_stack, from_stack, signature
from refnn.transforms.custom import custom_vjp

LAYERS = InterceptorStack("layer")

if TYPE_CHECKING:
    from refnn.stack.base import Layer


class Initialization(NamedTuple):
    pending: set[Layer]
    interpreter: Interpreter  # of whoever called `init`: the weights are made there, not traced


INITIALIZING: Scope[Initialization | None] = Scope("layer initialization", None)


def run(layer: Layer, inputs: Any, key: LazyKey, beneath: Stack = ()) -> Any:
    """Return a layer's outputs. `beneath` is the rest of the stack, to show in an error."""
    return LAYERS.around(_run, layer)(layer, inputs, key, beneath)


def _run(layer: Layer, inputs: Any, key: LazyKey, beneath: Stack) -> Any:
    initialization = INITIALIZING.get()
    with blaming(layer, "forward", inputs, beneath):
        _check_inputs(layer, inputs)
        _check_weights(layer)
        if layer.has_backward and initialization is None:
            outputs = _run_with_own_backward(layer, inputs, key())
        else:
            outputs = _forward(layer, inputs, key)
        _check_outputs(layer, inputs, outputs)
        return outputs


def run_sublayer(parent: Layer, index: int, stack: Stack, key: LazyKey | None = None) -> Stack:
    """Pop a sublayer's inputs, run it, and push its outputs. Its key is `split(rng, n)[index]`."""
    layer = parent.sublayers[index]
    inputs, beneath = stack[: layer.n_in], stack[layer.n_in :]
    given = from_stack(inputs)
    key = key or functools.partial(_subkey, binding(parent).key, index)
    if (initialization := INITIALIZING.get()) is not None:
        if layer in initialization.pending and len(inputs) == layer.n_in:
            _initialize_on_the_way(layer, given, initialization)
        return as_stack(run(layer, given, key, beneath)) + beneath
    if binding(layer).first_use in (None, (parent, index)):
        return as_stack(run(layer, given, key, beneath)) + beneath
    # A later use has only a marker in the state, so what it writes is dropped.
    with bound(layer, GET_WEIGHTS_FROM_CACHE, GET_STATE_FROM_CACHE, within_call=True):
        return as_stack(run(layer, given, key, beneath)) + beneath


def apply(layer: Layer, inputs: Any, weights: Any, state: Any, key: LazyKey) -> tuple[Any, Any]:
    """Return a layer's outputs and new state, and change nothing."""
    try:
        bindings = bound(layer, weights, state)
    except StructureError as error:
        error.path[0] = error.path[0]._replace(stack=describe_stack(inputs))
        raise
    with bindings, INITIALIZING.set(None):
        return run(layer, inputs, key), gather(layer, "state")


@contextmanager
def rerunning(layer: Layer, weights: Any, state: Any, rng: Array | None) -> Iterator[None]:
    """Give a layer the weights, state and key of one run, to repeat or to undo that run."""
    with bound(layer, weights, state, within_call=True):
        binding(layer).key = key_for(layer, rng)
        yield


def apply_plainly(layer: Layer, inputs: Any, weights: Any, state: Any, rng: Any) -> tuple[Any, Any]:
    """Like `apply`, but pass over the layer's own `backward`."""
    with rerunning(layer, weights, state, rng):
        return layer.forward(inputs), gather(layer, "state")


def key_for(layer: Layer, rng: Array | None) -> LazyKey:
    """Return `rng`, or for None the layer's own key."""
    return binding(layer).key if rng is None else lambda: rng


def initial_values(layer: Layer, input_signature: Any, rng: Array | None) -> tuple[Any, Any]:
    """Return new weights and state for a layer, and change nothing."""
    if {type(entry) for entry in as_stack(input_signature)} == {int}:
        raise TypeError(
            f"`init` takes a signature, but {input_signature} looks like a shape. Pass "
            "`ShapeDtype(shape)`, or `signature(inputs)`."
        )
    with bound(layer, GET_WEIGHTS_FROM_CACHE, GET_STATE_FROM_CACHE), initializing(layer):
        if rng is not None:
            layer.rng = rng
        _initialize(layer, input_signature)
        return gather(layer, "weights"), gather(layer, "state")


@contextmanager
def initializing(layer: Layer) -> Iterator[None]:
    """Join the initialization that is under way, or else begin one of all under `layer`."""
    outer = INITIALIZING.get()
    pending = set(first_uses(layer)) if outer is None else outer.pending
    with INITIALIZING.set(Initialization(pending, current())):
        yield


def _initialize_on_the_way(layer: Layer, inputs: Any, initialization: Initialization) -> None:
    with interpreter.set(initialization.interpreter):
        if layer._forward_initializes():
            _begin_anew(layer)
        else:
            _initialize(layer, signature(inputs))


def _initialize(layer: Layer, input_signature: Any) -> None:
    _begin_anew(layer)
    with blaming(layer, "init", input_signature):
        layer.init_weights_and_state(input_signature)


def _begin_anew(layer: Layer) -> None:
    if initialization := INITIALIZING.get():
        initialization.pending.discard(layer)
    if layer._own_state_at is not None:
        binding(layer).cells["state"].set(EMPTY_STATE)


def _subkey(key: LazyKey, index: int) -> Array:
    return fold_in(key(), index)


def _forward(layer: Layer, inputs: Any, key: LazyKey) -> Any:
    held = binding(layer)
    resting, held.key = held.key, key
    try:
        return layer.forward(inputs)
    finally:
        held.key = resting


def _run_with_own_backward(layer: Layer, inputs: Any, rng: Array) -> Any:
    def call(inputs: Any, weights: Any, state: Any, rng: Array) -> tuple[Any, Any]:
        return apply_plainly(layer, inputs, weights, state, rng)

    def forward(*args: Any) -> tuple[Any, Any]:
        result = call(*args)
        return result, (args, result)

    def backward(residuals: Any, cotangents: Any) -> tuple[Any, ...]:
        (inputs, weights, state, rng), (outputs, new_state) = residuals
        with blaming(layer, "backward", inputs), rerunning(layer, weights, state, rng):
            of_inputs, of_weights = layer.backward(
                inputs, outputs, cotangents[0], weights, state, new_state, rng
            )
            return _nested_like(inputs, of_inputs), _nested_like(weights, of_weights), None, None

    call.__name__ = layer.name
    rule = custom_vjp(call)
    rule.defvjp(_under_present_scopes(forward), _under_present_scopes(backward))
    outputs, state = rule(inputs, gather(layer, "weights"), gather(layer, "state"), rng)
    store(layer, "state", state)
    return outputs


def _under_present_scopes(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule may run after the call has ended, but must meet the same getters and policies."""
    scopes = contextvars.copy_context()

    def resumed(*args: Any) -> Any:
        copy = scopes.copy()
        copy.run(interpreter.assign, current())  # its operations belong to whoever runs it
        return copy.run(rule, *args)

    return resumed


def _nested_like(values: Any, gradients: Any) -> Any:
    """A layer may answer a list with a tuple."""
    structure, found = tree.structure(values), tree.leaves(gradients)
    return structure.unflatten(found) if len(found) == structure.num_leaves else gradients


@contextmanager
def blaming(layer: Layer, action: str, inputs: Any, beneath: Stack = ()) -> Iterator[None]:
    """Turn an exception into this layer's LayerError, or add the layer to the path of one."""

    def values() -> Stack:
        return (() if inputs is None else as_stack(inputs)) + beneath

    try:
        yield
    except LayerError as error:
        error.path.insert(0, Step(layer._heading(), layer._origin, describe_stack(values())))
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if action == "forward" and layer._lacks_weights():
            cause += f"\n{layer.name} has no weights. Call `init(signature(inputs))` first."
        raise LayerError(layer._heading(), action, layer._origin, values(), cause) from error


def check_count(layer: Layer, inputs: Any) -> Stack:
    """Return the inputs as a stack, which must hold just what the layer takes."""
    stack = as_stack(inputs)
    if len(stack) != layer.n_in:
        raise _miscount(layer, inputs)
    return stack


def _miscount(layer: Layer, inputs: Any) -> Exception:
    count = len(as_stack(inputs))
    repair = "Pass several inputs as a tuple, and see to it that earlier layers leave enough."
    if count > layer.n_in:
        repair = "Put the layer in a Serial, which passes the others on."
    kind = ValueError if isinstance(inputs, tuple | list) else TypeError
    return kind(f"{layer.name} has n_in={layer.n_in}, but the stack holds {count}. {repair}")


def _check_inputs(layer: Layer, inputs: Any) -> None:
    if len(as_stack(inputs)) < layer.n_in and not layer._defers_counts():
        raise _miscount(layer, inputs)


def _check_weights(layer: Layer) -> None:
    if layer._weight_count:
        weights = gather(layer, "weights")
        if len(tree.leaves(weights)) != layer._weight_count:
            raise ValueError(
                f"`init` made {layer._weight_count} arrays for the weights of {layer.name}, but it "
                f"was given {describe_stack([weights])}. Keep the structure that `init` returns."
            )


def _check_outputs(layer: Layer, inputs: Any, outputs: Any) -> None:
    if outputs is None:
        raise ValueError(f"{layer.name} returned None. Return its outputs, or () if it has none.")
    count, surplus = len(as_stack(outputs)), len(as_stack(inputs)) - layer.n_in
    if count not in (layer.n_out, layer.n_out + surplus) and not layer._defers_counts():
        raise ValueError(
            f"{layer.name} has n_out={layer.n_out}, but returned {count}: "
            f"({describe_stack(outputs)}). Declare the number of its outputs as `n_out`."
        )
