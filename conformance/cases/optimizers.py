"""The optimizers whose steps `recording/optimizers.py` records from Optax."""

from typing import Any

import numpy as np

STEPS = 10

# A linear schedule computes in float32 even with x64, so these have numbers that it holds exactly.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "OPT-5": {
        "sgd": lambda o: o.sgd(0.1),
        "sgd_momentum": lambda o: o.sgd(0.1, 0.9),
        "sgd_nesterov": lambda o: o.sgd(0.1, 0.9, nesterov=True),
    },
    "OPT-6": {
        "adam": lambda o: o.adam(0.1),
        "adam_settings": lambda o: o.adam(0.1, b1=0.8, b2=0.9, eps=0.1, eps_root=0.2),
        "adam_nesterov": lambda o: o.adam(0.1, nesterov=True),
    },
    "OPT-8": {
        "rmsprop": lambda o: o.rmsprop(0.1, 0.8, eps=0.1, initial_scale=0.5),
        "rmsprop_eps_outside": lambda o: o.rmsprop(0.1, eps=0.1, eps_in_sqrt=False),
        "rmsprop_centered": lambda o: o.rmsprop(0.1, centered=True),
        "rmsprop_corrected": lambda o: o.rmsprop(0.1, bias_correction=True),
        "rmsprop_both": lambda o: o.rmsprop(0.1, eps=0.5, centered=True, bias_correction=True),
        "rmsprop_momentum": lambda o: o.rmsprop(o.linear_schedule(0.125, 0, 8), momentum=0.5),
    },
    "OPT-9": {"adamw": lambda o: o.adamw(0.1, weight_decay=0.3)},
    "OPT-10": {
        "adamw_mask": lambda o: o.adamw(0.1, weight_decay=0.3, mask={"w": True, "b": False}),
    },
    "OPT-11": {"clipped": lambda o: o.chain(o.clip_by_global_norm(2.0), o.sgd(0.1, 0.5))},
    "OPT-12": {
        "scheduled": lambda o: o.adamw(
            o.warmup_cosine_decay_schedule(0.0625, 0.1875, 2, 8, 0.05),
            weight_decay=o.linear_schedule(0.5, 0.25, 4, 2),
        ),
    },
}


def run(jnp: Any, optax: Any, optimizer: Any, transform: Any = lambda f: f) -> Any:
    """Return the parameters after each step, a row for each.

    The gradients are fixed beforehand, so that no step's rounding can grow in a later one.
    """
    gradients = (np.arange(STEPS * 9).reshape(STEPS, 9) ** 2 % 23 - 10.5) / 8

    def as_tree(row):
        return {"w": jnp.asarray(row[:6].reshape(2, 3)), "b": jnp.asarray(row[6:])}

    @transform
    def step(params, state, gradient):
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    params = as_tree(np.linspace(-1, 1, 9))
    state, history = optimizer.init(params), []
    for gradient in gradients:
        params, state = step(params, state, as_tree(gradient))
        history.append(np.append(params["w"], params["b"]))
    return np.stack(history)
