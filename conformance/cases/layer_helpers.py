"""What the cases of layers share: one run of a function, random inputs, a numerical gradient."""

import numpy as np

EPS = 2.0**-23


def init_and_apply(hk, f, *args):
    """Initialize a function and apply it once. Gives its result, its params and its new state."""
    model = hk.transform_with_state(f)
    params, state = model.init(42, *args)
    result, state = model.apply(params, state, 42, *args)
    return result, params, state


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def shapes(params):
    return {f"{path}/{name}": x.shape for path in params for name, x in params[path].items()}


def central_differences(f, x, step=1e-6):
    """The gradient of a float64 NumPy function, an element at a time."""
    nudges = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([f(x + nudge) - f(x - nudge) for nudge in nudges], x.shape) / (2 * step)
