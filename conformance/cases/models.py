"""Whole models, written once for any framework that has the names of Haiku, JAX and Optax.

`recording/models.py` trains them with the real ones, and `test_models.py` holds a backend to what
that recorded. To add a model, write its forward pass, list it in `MODELS`, and record it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

SEED, STEPS, LEARNING_RATE = 42, 3, 0.01
# Adam divides a gradient by its own size plus this. At the usual 1e-8, the rounding error in a
# gradient that should be zero becomes a full step in a random direction.
ADAM_EPS = 1e-3

Nest = dict[str, Any]


class Framework(NamedTuple):
    hk: Any
    jax: Any
    jnp: Any
    optax: Any


@dataclass(frozen=True)
class Model:
    """A classifier. `forward(framework, x, is_training)` returns logits `[..., classes]`.

    `roundings` counts those on the longest path from an input to a gradient, where a sum of n terms
    counts n. The bounds follow from it.
    """

    forward: Callable[[Framework, Any, bool], Any]
    make_input: Callable[[np.random.Generator], Any]
    roundings: int


def mlp(framework: Framework, x: Any, is_training: bool) -> Any:
    hk, jax = framework.hk, framework.jax
    x = jax.nn.relu(hk.BatchNorm(True, True, decay_rate=0.9)(hk.Linear(12)(x), is_training))
    if is_training:
        x = hk.dropout(hk.next_rng_key(), 0.25, x)
    return hk.nets.MLP([8, 4])(x)


MODELS = {
    # Sums of 10, 12 and 8 features, 4 classes and twice 16 rows, both forward and backward.
    "mlp": Model(mlp, lambda rng: rng.standard_normal((16, 10), np.float32), roundings=132),
}


class Training:
    """The pure functions that train `model` with Adam, each under `jit` if asked."""

    def __init__(self, model: Model, framework: Framework, jit: bool = False) -> None:
        self.framework = framework
        self.network = framework.hk.transform_with_state(
            lambda x, is_training: model.forward(framework, x, is_training)
        )
        self.optimizer = framework.optax.adam(LEARNING_RATE, eps=ADAM_EPS)
        wrap: Callable[[Any], Any] = framework.jax.jit if jit else lambda f: f
        self.init, self.step, self.evaluate = map(wrap, (self._init, self._step, self._evaluate))

    def key(self, step: int) -> Any:
        """The key of a step, where step 0 is `init`."""
        return self.framework.jax.random.PRNGKey(SEED + step)

    def run(self, batch: Nest) -> Iterator[Nest]:
        """Yield the params and state that the seed gives, then what each step makes of them."""
        latest = self.init(self.key(0), batch["x"])
        moments = self.optimizer.init(latest["params"])
        yield latest
        for step in range(1, STEPS + 1):
            latest, moments = self.step(latest, moments, self.key(step), batch)
            yield latest

    def _init(self, key: Any, x: Any) -> Nest:
        params, state = self.network.init(key, x, True)
        return {"params": params, "state": state}

    def _step(self, before: Nest, moments: Any, key: Any, batch: Nest) -> tuple[Nest, Any]:
        jax, optax = self.framework.jax, self.framework.optax

        def objective(params: Nest) -> tuple[Any, Nest]:
            logits, state = self.network.apply(params, before.get("state"), key, batch["x"], True)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()
            return loss, {"outputs": {"logits": logits, "loss": loss}, "state": state}

        gradients, after = jax.grad(objective, has_aux=True)(before["params"])
        updates, moments = self.optimizer.update(gradients, moments)
        params = optax.apply_updates(before["params"], updates)
        return after | {"gradients": gradients, "params": params}, moments

    def _evaluate(self, latest: Nest, x: Any) -> Any:
        return self.network.apply(latest["params"], latest.get("state"), None, x, False)[0]


def flatten(nest: Mapping[str, Any], prefix: str = "") -> Nest:
    """Name each array by its keys, joined with colons since module paths hold slashes."""
    flat: Nest = {}
    for key, value in nest.items():
        name = prefix + key
        flat |= flatten(value, f"{name}:") if isinstance(value, Mapping) else {name: value}
    return flat


def unflatten(flat: Mapping[str, Any]) -> Nest:
    """The inverse of `flatten`, but for empty mappings."""
    nest: Nest = {}
    for name, value in flat.items():
        *outer, last = name.split(":")
        branch = nest
        for key in outer:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return nest
