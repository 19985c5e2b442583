"""Faults in scopes, `jit`, derivatives, loops, branches and `vmap`."""

import contextvars
import functools
import threading
from contextlib import contextmanager
from numbers import Real

import numpy as np

import refnn as hk
from refnn import numpy as jnp
from refnn import tree
from refnn.core import threads
from refnn.core.autodiff import Tape
from refnn.core.interpreter import EVALUATE, current
from refnn.core.scope import Scope
from refnn.modules.conventions import initializing
from refnn.transforms.batching import map_all, run_batched
from refnn.transforms.control import masking, scan, switch, while_loop
from refnn.transforms.custom_rules import CustomRule
from refnn.transforms.jvp import Forward
from refnn.transforms.static import static_parameters

from .seams import caught_by, intercepted

fault = caught_by("test_scopes.py")


@fault("a scope leaks across threads", threading.Thread, "start")
def _(start, thread):
    thread.run = functools.partial(contextvars.copy_context().run, thread.run)
    start(thread)


@fault("a scope outlives an exception", Scope, "set")
@contextmanager
def _(set, scope, value):
    block = set(scope, value)
    yield block.__enter__()
    block.__exit__(None, None, None)


fault = caught_by("test_tracing.py")


def jit_keyed_by(key):
    """Make a jitted function take a static argument for the first that had the same key."""

    def interceptor(jit, fun, static_argnums=None, static_argnames=None):
        positions, names = static_parameters(fun, static_argnums, static_argnames)
        first = {}

        def seen(place, x):
            return first.setdefault((place, key(x)), x) if place in positions + names else x

        def call(jitted, *args, **kwargs):
            args = [seen(i, x) for i, x in enumerate(args)]
            return jitted(*args, **{name: seen(name, x) for name, x in kwargs.items()})

        jitted = jit(fun, static_argnums=static_argnums, static_argnames=static_argnames)
        return intercepted(jitted, call)

    return interceptor


fault("jit's key lacks the static arguments", hk.jit)(jit_keyed_by(lambda x: None))
fault("jit takes 1 for 1.0", hk.jit)(jit_keyed_by(lambda x: x if isinstance(x, Real) else id(x)))


fault = caught_by("test_gradients.py")


@fault("grad misses another thread's work", threads.after_computing)
def _(after_computing, args, results):
    return None


@fault("another thread may take a value out of grad", EVALUATE, "differentiates")
def _(differentiates, array):
    return False


fault = caught_by("test_forward_mode.py")


def only_first(count, tangents):
    return [*tangents[:count], *[None] * len(tangents[count:])]


@fault("jvp takes a scan's constants to stand still", scan.scan_op, "push_forward")
def _(push_forward, args, tangents, params):
    return push_forward(args, only_first(sum(params["counts"]), tangents), params)


@fault("jvp takes a while loop's constants to stand still", while_loop.while_op, "push_forward")
def _(push_forward, args, tangents, params):
    return push_forward(args, only_first(len(params["body"].outputs), tangents), params)


@fault("jvp always follows the first branch", switch.switch_op, "push_forward")
def _(push_forward, args, tangents, params):
    _, of_first = push_forward([jnp.zeros_like(args[0]), *args[1:]], tangents, params)
    return push_forward(args, tangents, params)[0], of_first


@fault("a carry that stands still gets a tangent of zeros", scan.scan_op, "push_forward")
def _(push_forward, args, tangents, params):
    floats = [jnp.zeros_like(x) if x.dtype.kind == "f" else None for x in args]
    return push_forward(args, [z if t is None else t for t, z in zip(tangents, floats)], params)


def custom_jvp_is_ignored(when):
    def interceptor(call, rule, function, args):
        ignored = rule.kind == "custom_jvp" and when(current())
        return function(*args) if ignored else call(rule, function, args)

    return interceptor


for name, when in {
    "grad ignores a custom_jvp": lambda interpreter: isinstance(interpreter, Tape),
    "jvp ignores a custom_jvp": lambda interpreter: isinstance(interpreter, Forward),
    "a trace forgets a custom_jvp": lambda interpreter: interpreter.bottom is not EVALUATE,
}.items():
    fault(name, CustomRule, "call")(custom_jvp_is_ignored(when))


@fault("defjvps uses only the first rule", hk.custom_jvp, "defjvps")
def _(defjvps, function, first, *others):
    defjvps(function, first, *[None] * len(others))


@fault("a Jacobian's blocks are transposed", hk.jacrev)
def _(jacrev, *args, **kwargs):
    jacobian = jacrev(*args, **kwargs)
    return lambda *args, **kwargs: tree.map(jnp.transpose, jacobian(*args, **kwargs))


@fault("jacfwd's blocks have the argument's dtype", hk.jacfwd)
def _(jacfwd, *args, **kwargs):
    return hk.jacrev(*args, **kwargs)


@fault("a Hessian has only its diagonal", hk.hessian)
def _(hessian, fun):
    return lambda x: hessian(fun)(x) * jnp.eye(len(x))


@fault("linearize runs its function for each tangent", hk, "linearize")
def _(linearize, fun, *primals, **options):
    output, _, *aux = linearize(fun, *primals, **options)
    return output, lambda *tangents: hk.jvp(fun, primals, tangents, **options)[1], *aux


fault = caught_by("test_control.py")


@fault("a reverse scan begins at the front", hk.scan)
def _(scan, f, init, xs=None, length=None, reverse=False, unroll=1):
    if reverse and initializing():  # which runs its first step apart from the others
        xs = tree.map(lambda x: jnp.concatenate([x[:-1], x[:1]]), xs)
    return scan(f, init, xs, length, reverse, unroll)


@fault("a reverse scan's first output is misplaced", hk.scan)
def _(scan, f, init, xs=None, length=None, reverse=False, unroll=1):
    carry, ys = scan(f, init, xs, length, reverse, unroll)
    if reverse and initializing():
        ys = tree.map(lambda y: jnp.concatenate([y[-1:], y[:-1]]), ys)
    return carry, ys


@fault("cond takes only 1 for true", switch.cond)
def _(cond, pred, *args):
    return cond(pred == 1 if isinstance(pred, Real | np.ndarray | hk.Array) else pred, *args)


@fault("an empty loop runs once at init", hk.fori_loop)
def _(fori_loop, lower, upper, *args, **options):
    if initializing() and type(lower) is type(upper) is int:
        upper = max(upper, lower + 1)
    return fori_loop(lower, upper, *args, **options)


@fault("vmap's rows share a key", hk.vmap)
def _(vmap, *args, split_rng=None, **options):
    return vmap(*args, split_rng=split_rng and False, **options)


def unmasked(run_masked, body, active, args, mapped):
    return map_all(len(active), *run_batched(body, args, mapped))


fault("a branch runs on the rows that didn't take it", switch, "run_masked")(unmasked)
fault("a loop's body runs on the rows that have stopped", while_loop, "run_masked")(unmasked)


@fault("a branch is masked only for its gradient", masking.may_raise)
def _(may_raise, body):
    return False


@fault("a row that has stopped takes the others' steps", while_loop, "select")
def _(select, active, stepped, stopped):
    return stepped
