"""Faults in variables, tapes, views, replicas and quantizers."""

import functools
from contextlib import nullcontext

import refnn as hk
from refnn import numpy as jnp
from refnn import variables
from refnn.core.interpreter import EVALUATE
from refnn.distribute.variables import DistributedVariable, MirroredVariable
from refnn.quant import functions
from refnn.variables import GradientTape, QuantizedVariable, Variable, guards
from refnn.variables.autocast import _cast
from refnn.variables.tape import _Recorder
from refnn.variables.variable import OWNERS
from refnn.variables.view import View

from .seams import caught_by, intercepted

fault = caught_by("test_variables.py")


@fault("a tape watches frozen variables", _Recorder, "_trainable")
def _(trainable, tape, cell):
    return OWNERS.get(cell) if tape.watches_accessed else None


@fault("a tape records while it is paused", GradientTape, "stop_recording")
def _(stop_recording, tape):
    with stop_recording(tape):  # which refuses a tape that isn't recording
        return nullcontext()


@fault("a tape may be used twice", GradientTape, "__init__")
def _(init, tape, persistent=False, **options):
    init(tape, True, **options)


@fault("a tape misses a variable that another thread reads", EVALUATE, "read")
def _(read, cell):
    return cell.value


@fault("assign_sub adds", Variable, "assign_sub")
def _(assign_sub, variable, *args, **kwargs):
    return variable.assign_add(*args, **kwargs)


def unguarded(attribute):
    return lambda assume, attributes, name: name == attribute or assume(attributes, name)


fault("a frozen variable trains on under jit", guards.assume)(unguarded("trainable"))
fault("jit misses a new constraint", guards.assume)(unguarded("constraint"))


fault = caught_by("test_autocast.py")


def jit_ignoring(get, set):
    """Make a jitted function see a scope as it was at its first call."""

    def interceptor(jit, *args, **options):
        first = functools.cache(get)

        def call(jitted, *args, **kwargs):
            with set(first()):
                return jitted(*args, **kwargs)

        return intercepted(jit(*args, **options), call) if args else jit(**options)

    return interceptor


fault("jit ignores autocast", hk.jit)(jit_ignoring(_cast.get, _cast.set))


@fault("an inner scope can't turn autocast off", variables.enable_auto_cast_variables)
def _(enable, dtype, *args, **kwargs):
    return nullcontext() if dtype is None else enable(dtype, *args, **kwargs)


@fault("the cast dtype is always reported", variables.enable_auto_cast_variables)
def _(enable, dtype, report_cast_dtype=True):
    return enable(dtype, True)


fault = caught_by("test_replicas.py")


@fault("every replica reads the first copy", MirroredVariable, "stored")
def _(stored, variable):
    stored(variable)  # which refuses the replicas of another strategy
    return variable.cells[0].get()


@fault("the last replica counts as the first", DistributedVariable, "_aggregated")
def _(aggregated, variable, values):
    return aggregated(variable, values[::-1])


fault = caught_by("test_quantization.py")


@fault("a view's reading is taken for what is stored", View, "stored")
def _(stored, view):
    return view.value()


@fault("an inner view is skipped", View, "value")
def _(value, view):
    return view.on_read(view.stored())


fault("jit ignores the quantized scope", hk.jit)(
    jit_ignoring(variables.should_quantize, variables.quantized_scope)
)


@fault("a variable is always quantized", QuantizedVariable, "on_read")
def _(on_read, view, value):
    with variables.quantized_scope(True):
        return on_read(view, value)


fault = caught_by("test_quantizers.py")


@fault("sign(0) is 0", functions.sign)
def _(sign, x):
    return sign(x) * (jnp.asarray(x) != 0)


@fault("sign(-0.0) is -1", functions.sign)
def _(sign, x):
    return jnp.where(1 / jnp.asarray(x) < 0, -1, sign(x))


@fault("heaviside(0) is 1", functions.heaviside)
def _(heaviside, x):
    return jnp.where(jnp.asarray(x) == 0, 1, heaviside(x))
