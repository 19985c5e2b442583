"""Faults in policies, loss scales and optimizers."""

import dataclasses
from contextlib import contextmanager

import refnn as hk
from refnn import mixed_precision, ops, optim, tree
from refnn import numpy as jnp
from refnn.mixed_precision import DynamicLossScale, Policy, current_policy
from refnn.mixed_precision.module_policies import _Policies
from refnn.modules.frame import FRAME
from refnn.modules.hooks import METHOD_INTERCEPTORS
from refnn.optim import moments

from .seams import caught_by, intercepted

fault = caught_by("test_policies.py")


@fault("a policy is ignored", METHOD_INTERCEPTORS, "link")
def _(link, interceptor, method, context):
    is_policy = interceptor is METHOD_INTERCEPTORS.installed.get()
    return method if is_policy else link(interceptor, method, context)


@fault("a class's policy beats a path's", _Policies, "of")
def _(of, policies, module):
    pathless = object.__new__(type(module))
    return of(policies, pathless) or of(policies, module)


@fault("outputs are not cast", Policy, "cast_to_output")
def _(cast_to_output, policy, x):
    return x if FRAME.get() else cast_to_output(policy, x)


def made_in(choose):
    """Under a policy, make each parameter in the dtype `choose(policy, dtype)`."""

    def creator(next_creator, shape, dtype, init, context):
        policy = current_policy()
        return next_creator(shape, choose(policy, dtype) if policy else dtype, init)

    def interceptor(get_parameter, *args, **kwargs):
        with hk.custom_creator(creator):
            return get_parameter(*args, **kwargs)

    return interceptor


fault("parameters are made in the compute dtype", hk.get_parameter)(
    made_in(lambda policy, dtype: policy.compute_dtype if dtype == policy.param_dtype else dtype)
)
fault("integer parameters are made as floats", hk.get_parameter)(
    made_in(lambda policy, dtype: policy.param_dtype)
)


@fault("state is cast", hk.get_state)
def _(get_state, *args, **kwargs):
    value, policy = get_state(*args, **kwargs), current_policy()
    return policy.cast_to_compute(value) if policy else value


@fault("push_policy forgets the old policy", mixed_precision.push_policy)
@contextmanager
def _(push_policy, cls, policy):
    with push_policy(cls, policy):
        yield
    mixed_precision.clear_policy(cls)


@fault("a pushed policy outlives an exception", mixed_precision.push_policy)
@contextmanager
def _(push_policy, cls, policy):
    try:
        with push_policy(cls, policy):
            yield
    except Exception:
        mixed_precision.set_policy(cls, policy)
        raise


@fault("a policy casts integers", Policy, "cast_to_compute")
def _(cast_to_compute, policy, x):
    is_integer = lambda leaf: hasattr(leaf, "dtype") and leaf.dtype.kind == "i"
    return cast_to_compute(policy, tree.map(lambda x: 1.0 * x if is_integer(x) else x, x))


fault = caught_by("test_loss_scaling.py")


@fault("the scale grows a step late", DynamicLossScale, "adjust")
def _(adjust, scale, finite):
    late = dataclasses.replace(scale, period=scale.period + 1)
    return scale.with_state(*tree.leaves(adjust(late, finite)))


@fault("the scale grows to infinity", DynamicLossScale, "adjust")
def _(adjust, scale, finite):
    new = adjust(scale, finite)
    size = jnp.where(finite & (new.counter == 0), scale.loss_scale * scale.factor, new.loss_scale)
    return new.with_state(size, new.counter, new.skips)


@fault("the scale has no floor", DynamicLossScale, "adjust")
def _(adjust, scale, finite):
    new = adjust(scale, finite)
    size = jnp.where(finite, new.loss_scale, scale.loss_scale / scale.factor)
    return new.with_state(size, new.counter, new.skips)


@fault("a bad step keeps the count", DynamicLossScale, "adjust")
def _(adjust, scale, finite):
    new = adjust(scale, finite)
    return new.with_state(new.loss_scale, jnp.where(finite, new.counter, scale.counter), new.skips)


@fault("infinity counts as finite", mixed_precision.all_finite)
def _(all_finite, gradients):
    return all_finite(tree.map(lambda g: jnp.where(jnp.isinf(g), 0, g), gradients))


@fault("one finite gradient is enough", mixed_precision.all_finite)
def _(all_finite, gradients):
    return jnp.stack([all_finite(g) for g in tree.leaves(gradients) or [()]]).any()


@fault("a bad step is not skipped", optim.Optimizer, "_step")
def _(step, optimizer, gradients, variables, keep):
    step(optimizer, gradients, variables, None)


fault = caught_by("test_quantized_training.py")


def in_update(interceptor):
    """Turn an interceptor of `update` into one of the function that makes the transformation."""

    def make_faulty(make, *args, **kwargs):
        made = make(*args, **kwargs)
        return made._replace(update=intercepted(made.update, interceptor))

    return make_faulty


def negated(values):
    return tree.map(jnp.negative, values)


@fault("Bop flips against the gradient", optim.bop)
@in_update
def _(update, gradients, state, params=None):
    flips, _ = update(negated(gradients), state._replace(m=negated(state.m)), params)
    return flips, update(gradients, state, params)[1]


@fault("Bop flips on the old average", optim.bop)
@in_update
def _(update, gradients, state, params=None):
    flips, _ = update(state.m, state, params)  # a gradient that leaves the average as it is
    return flips, update(gradients, state, params)[1]


@fault("Bop sends a tie to -1", optim.bop)
@in_update
def _(update, gradients, state, params=None):
    # Only a tie tells the rule from its mirror image.
    flips, _ = update(negated(gradients), state._replace(m=negated(state.m)), negated(params))
    return negated(flips), update(gradients, state, params)[1]


fault = caught_by("test_optimizers.py")


@fault("Adam corrects both moments alike", ops.adam_update, "results")
def _(results, gradient, mu, nu, of_mu, of_nu, **settings):
    return results(gradient, mu, nu, of_mu, of_mu, **settings)


@fault("Adam's count stands still", moments.scale_by_adam)
@in_update
def _(update, gradients, state, params=None):
    updates, new_state = update(gradients, state, params)
    return updates, new_state._replace(count=state.count)


@fault("RMSProp's epsilon is always outside the root", moments.scale_by_rms)
def _(scale_by_rms, decay, eps, initial_scale, eps_in_sqrt, *options):
    return scale_by_rms(decay, eps, initial_scale, False, *options)


@fault("Adam's averages are kept in 16 bits", optim.adam)
@in_update
def _(update, *args, **kwargs):
    updates, (adam, *others) = update(*args, **kwargs)
    nu = tree.map(lambda nu, u: nu.astype(u.dtype).astype(nu.dtype), adam.nu, updates)
    return updates, (adam._replace(nu=nu), *others)
