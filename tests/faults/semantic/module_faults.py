"""Faults in hooks, contexts, transforms, names, keys, lifting and layers."""

import functools
import re
from contextlib import contextmanager, nullcontext

import refnn as hk
from refnn import random
from refnn.core.interceptors import InterceptorStack
from refnn.modules import hooks, naming
from refnn.modules.context import Context, FrozenStore, Store
from refnn.modules.frame import FRAME, Frame
from refnn.modules.naming import Names

from .seams import caught_by, intercepted

fault = caught_by("test_interceptors.py")


def linked(stack, innermost_first, function, context):
    for interceptor in innermost_first:
        function = stack.link(interceptor, function, context)
    return function


def entry(bundles, name):
    """Return the running module's entry of this name, or None."""
    return bundles.get(hk.current_name(), {}).get(name)


@fault("getters run in reverse", hooks.PARAMETER_GETTERS, "around")
def _(around, function, context):
    return linked(hooks.PARAMETER_GETTERS, hooks.PARAMETER_GETTERS.in_force, function, context)


@fault("only the innermost hook runs", InterceptorStack, "around")
def _(around, stack, function, context):
    return linked(stack, stack.in_force[-1:], function, context)


@fault("leaving a block drops every hook", InterceptorStack, "push")
@contextmanager
def _(push, stack, interceptor):
    with push(stack, interceptor):
        yield
    stack.suspended().__enter__()


@fault("getters see only the first read", hk.get_parameter)
def _(get_parameter, name, *args, **kwargs):
    is_new = entry(hk.get_params(), name) is None
    with nullcontext() if is_new else hooks.PARAMETER_GETTERS.suspended():
        return get_parameter(name, *args, **kwargs)


@fault("state getters see only the first read", hk.get_state)
def _(get_state, name, *args, **kwargs):
    is_new = entry(hk.get_current_state(), name) is None
    with nullcontext() if is_new else hooks.STATE_GETTERS.suspended():
        return get_state(name, *args, **kwargs)


def always(**forced):
    return lambda function, *args, **options: function(*args, **options | forced)


fault("getters always see state", hk.custom_getter)(always(state=True))
fault("getters always see params", hk.custom_getter)(always(params=True))
fault("creators always see state", hk.custom_creator)(always(state=True))
fault("creators always see params", hk.custom_creator)(always(params=True))


@fault("a setter's result is dropped", hk.custom_setter)
def _(custom_setter, setter):
    def unheard(next_setter, value, context):
        setter(next_setter, value, context)
        return value

    return custom_setter(unheard)


@fault("a creator can't change the dtype", hk.custom_creator)
def _(custom_creator, creator, **options):
    def unheard(next_creator, shape, dtype, init, context):
        create = lambda shape, _, init: next_creator(shape, dtype, init)
        return creator(create, shape, dtype, init, context)

    return custom_creator(unheard, **options)


@fault("a method interceptor loses keywords", hk.intercept_methods)
def _(intercept_methods, interceptor):
    return intercept_methods(lambda method, args, _, at: interceptor(method, args, {}, at))


fault = caught_by("test_contexts.py")


@fault("the caller's params are shared", FrozenStore, "__init__")
def _(init, store, given):
    init(store, given)
    store.given = {path: given[path] for path in store.given}


@fault("the initial state follows every write", Context, "write_state")
def _(write_state, context, path, name, value):
    write_state(context, path, name, value)
    context.initial_state.put(path, name, value)


@fault("a context forgets its names on leaving", Context, "__enter__")
def _(enter, context):
    enter(context)
    FRAME.assign(FRAME.get()._replace(names=Names()))
    return context


@fault("apply makes missing parameters", hk.new_context)
def _(new_context, **given):
    context = new_context(**given)
    context.params = Store(context.collect_params())
    return context


fault = caught_by("test_stores.py")


@fault("only the rank is checked", hk.get_parameter)
def _(get_parameter, name, shape, *args, **kwargs):
    stored = getattr(entry(hk.get_params(), name), "shape", shape)
    return get_parameter(name, stored if len(stored) == len(shape) else shape, *args, **kwargs)


@fault("a shape is not checked", hk.get_parameter)
def _(get_parameter, name, shape, *args, **kwargs):
    stored = getattr(entry(hk.get_params(), name), "shape", shape)
    return get_parameter(name, stored, *args, **kwargs)


@fault("collected bundles are the store's own", FrozenStore, "collect")
def _(collect, store, *args):
    return {path: store.given[path] for path in collect(store, *args)}


fault = caught_by("test_transforms.py")


def with_apply(pair, interceptor):
    return pair._replace(apply=intercepted(pair.apply, interceptor))


@fault("state is not threaded", hk.transform_with_state)
def _(transform, f):
    def unchanged(apply, params, state, *args, **kwargs):
        out, new_state = apply(params, state, *args, **kwargs)
        return out, {**new_state, **(state or {})}

    return with_apply(transform(f), unchanged)


@fault("apply ignores the state given", hk.transform_with_state)
def _(transform, f):
    def afresh(apply, params, state, *args, **kwargs):
        return apply(params, {} if isinstance(state, dict) else state, *args, **kwargs)

    return with_apply(transform(f), afresh)


@fault("init returns the final state", Context, "collect_initial_state")
def _(collect_initial_state, context):
    return context.collect_state()


@fault("apply with no params initializes", hk.new_context)
def _(new_context, params=None, **given):
    return new_context(params=params or None, **given)


@fault("transform drops state silently", hk.without_state)
def _(without_state, pair):
    stateless = lambda apply, *args, **kwargs: (apply(*args, **kwargs)[0], {})
    return without_state(with_apply(pair, stateless))


fault = caught_by("test_modules.py")
NUMBERED = re.compile(r"(\w+)_(\d+)")


@fault("numbers go on across calls", Frame, "calling")
def _(calling, frame, module, method):
    return calling(frame, module, method)._replace(names=frame.names)


@functools.cache
def beside(names, kind):
    """Return a record that a fault keeps for as long as these names are in use."""
    return kind()


@fault("a numbered name doesn't move the counter", Names, "claim")
def _(claim, names, prefix, name):
    return claim(beside(names, Names) if NUMBERED.fullmatch(name) else names, prefix, name)


@fault("a low number moves the counter back", Names, "claim")
def _(claim, names, prefix, name):
    following = beside(names, dict)
    if numbered := NUMBERED.fullmatch(name):
        following[numbered[1]] = f"{numbered[1]}_{int(numbered[2]) + 1}"
    return claim(names, prefix, following.pop(name, name))


@fault("a name may be taken twice", Names, "claim")
def _(claim, names, prefix, name):
    try:
        return claim(names, prefix, name)
    except ValueError:
        return claim(Names(), prefix, name)


@fault("a constructor's children have no tilde", naming.child_prefix)
def _(child_prefix, path, method):
    return child_prefix(path, "__call__" if method == "__init__" else method)


@fault("acronyms aren't split", naming.snake_case)
def _(snake_case, name):
    return snake_case(re.sub("[A-Z]+", lambda capitals: capitals[0].title(), name))


fault = caught_by("test_keys.py")


@fault("the kept key is the last of a split", hk.PRNGSequence, "reserve")
def _(reserve, keys, num):
    key, spare = keys.internal_state
    if num > 0:
        *fresh, key = random.split(key, num + 1)
        keys.replace_internal_state((key, (*spare, *fresh)))


@fault("a key is handed out twice", hk.PRNGSequence, "take")
def _(take, keys, num):
    taken = take(keys, num)
    if num > 1:
        key, spare = keys.internal_state
        keys.replace_internal_state((key, (taken[-1], *spare)))
    return taken


@fault("new keys jump the queue", hk.PRNGSequence, "reserve")
def _(reserve, keys, num):
    waiting = len(keys.internal_state[1])
    reserve(keys, num)
    key, spare = keys.internal_state
    keys.replace_internal_state((key, spare[waiting:] + spare[:waiting]))


@fault("with_rng stops at a module", hk.with_rng)
@contextmanager
def _(with_rng, key):
    def with_outer_keys(method, args, kwargs, context):
        with FRAME.set(FRAME.get()._replace(keys=outer.keys)):
            return method(*args, **kwargs)

    outer = FRAME.get()
    with with_rng(key), hk.intercept_methods(with_outer_keys):
        yield


fault = caught_by("test_lifting.py")


@fault("lifted state is not written back", hk.LiftWithStateUpdater, "update")
def _(update, updater, state):
    updater.ignore_update()


fault("lift may overwrite", hk.lift)(always(allow_reuse=True))


@fault("an updater may be forgotten", hk.LiftWithStateUpdater, "assert_used")
def _(assert_used, updater):
    pass


fault = caught_by("test_normalization.py")


@fault("an average is not debiased", hk.ExponentialMovingAverage, "__init__")
def _(init, average, *args, **kwargs):
    init(average, *args, **kwargs)
    average.zero_debias = False


fault = caught_by("test_layers.py")


@fault("local statistics update the averages", hk.BatchNorm, "__call__")
def _(call, norm, inputs, is_training, test_local_stats=False, *args, **kwargs):
    return call(norm, inputs, is_training or test_local_stats, test_local_stats, *args, **kwargs)


@fault("a warm-up is a step too long", hk.ExponentialMovingAverage, "__init__")
def _(init, average, *args, **kwargs):
    init(average, *args, **kwargs)
    if average.warmup_length:
        average.warmup_length += 1


def with_state_rounded(call, layer, x, *args, **kwargs):
    """Keep only the digits that the input has, though the state's dtype stays wide."""

    def rounded(next_setter, value, context):
        narrow = value.dtype.kind == "f" and getattr(x, "itemsize", None) == 2
        return next_setter(value.astype(x.dtype).astype(value.dtype) if narrow else value)

    with hk.custom_setter(rounded):
        return call(layer, x, *args, **kwargs)


fault("an average is kept in 16 bits", hk.ExponentialMovingAverage, "__call__")(with_state_rounded)
fault("BatchNorm's statistics are kept in 16 bits", hk.BatchNorm, "__call__")(with_state_rounded)
