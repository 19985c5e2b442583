"""Faults in the stack machine, and in Trax's layers on top of it."""

from refnn import stack as tl
from refnn.stack import gradients, machine
from refnn.stack.base import LAYER_CALLS
from refnn.stack.bindings import gather, is_marker, store

from .seams import caught_by, intercepted

fault = caught_by("test_stack.py")


@fault("sublayers share a key", machine.subkey)
def _(subkey, key, i, layers):
    return subkey(key, 0, layers)


@fault("outputs go beneath the stack", machine.serial)
def _(serial, *layers):
    def apply(weights, state, key, stack):
        state = list(state)
        for i, layer in enumerate(layers):
            inputs, beneath = stack[: layer.n_in], stack[layer.n_in :]
            outputs, state[i] = layer.apply(
                weights[i], state[i], machine.subkey(key, i, layers), inputs
            )
            stack = beneath + outputs
        return stack, tuple(state)

    return serial(*layers)._replace(apply=apply)


@fault("Parallel gives every sublayer the top", machine.parallel)
def _(parallel, *layers):
    def from_the_top(apply, weights, state, key, stack):
        return apply(weights, state, key, sum((stack[: layer.n_in] for layer in layers), ()))

    whole = parallel(*layers)
    return whole._replace(apply=intercepted(whole.apply, from_the_top))


@fault("Residual drops its shortcut", tl.Residual)
def _(Residual, *layers, shortcut=None):
    return Residual(*layers)


@fault("a shared layer's second use writes state", tl.Layer, "_call_bound")
def _(call, layer, inputs, weights, state, key):
    if not is_marker(state):
        return call(layer, inputs, weights, state, key)
    outputs, new_state = call(layer, inputs, weights, gather(layer, "state"), key)
    store(layer, state=new_state)
    return outputs, state


@fault("a layer's own backward is ignored", gradients, "custom_vjp")
def _(custom_vjp, function):
    function.defvjp = lambda forward, backward: None
    return function


@fault("Bidirectional shares its weights", tl.Bidirectional)
def _(Bidirectional, forward_layer, *args, **kwargs):
    forward_layer.__deepcopy__ = lambda memo: forward_layer
    return Bidirectional(forward_layer, *args, **kwargs)


fault = caught_by("test_reversible.py")


@fault("a layer with a backward loses its state", LAYER_CALLS, "around")
def _(around, function, layer):
    def stateless(run, inputs, weights, state, key):
        return run(inputs, weights, state, key)[0], state

    return around(intercepted(function, stateless) if layer.has_backward else function, layer)
