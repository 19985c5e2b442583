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
    return hk.nets.MLP([8, 4])(_dropout(hk, x, is_training))


def cnn(framework: Framework, x: Any, is_training: bool) -> Any:
    hk, jax = framework.hk, framework.jax
    x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(hk.Conv2D(4, 3)(x), is_training))
    x = hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(hk.Conv2D(6, 2, stride=2)(x), is_training))
    x = hk.avg_pool(x, (1, 2, 2, 1), 1, "SAME")
    return hk.Linear(4)(hk.Flatten()(x))


def transformer(framework: Framework, tokens: Any, is_training: bool) -> Any:
    hk, jax = framework.hk, framework.jax
    length, width = tokens.shape[1], 8
    causal = np.tri(length, dtype=bool)[None, None]
    x = hk.Embed(11, width)(tokens)
    x = x + hk.get_parameter("positions", [length, width], init=hk.initializers.TruncatedNormal())
    for _ in range(2):
        y = hk.LayerNorm(-1, True, True)(x)
        attention = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())
        x = x + _dropout(hk, attention(y, y, y, causal), is_training)
        x = x + hk.nets.MLP([16, width], activation=jax.nn.gelu)(hk.LayerNorm(-1, True, True)(x))
    return hk.Linear(11)(hk.LayerNorm(-1, True, True)(x))


def lstm(framework: Framework, x: Any, is_training: bool) -> Any:
    hk = framework.hk
    core = hk.DeepRNN([hk.LSTM(6), lambda h: _dropout(hk, h, is_training), hk.LSTM(6)])
    outputs, _ = hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))
    return hk.Linear(4)(outputs)


def resnet(framework: Framework, x: Any, is_training: bool) -> Any:
    network = framework.hk.nets.ResNet(
        blocks_per_group=(1, 1, 1, 1),
        num_classes=4,
        bottleneck=False,
        channels_per_group=(4, 4, 8, 8),
        use_projection=(False, False, True, False),
        strides=(1, 1, 2, 1),
        initial_conv_config={"output_channels": 4, "kernel_shape": 3},
        logits_config={"w_init": None},  # The default, zeros, lets no gradient through at first.
    )
    return network(x, is_training)


def _dropout(hk: Any, x: Any, is_training: bool) -> Any:
    return hk.dropout(hk.next_rng_key(), 0.25, x) if is_training else x


def _normal(*shape: int) -> Callable[[np.random.Generator], Any]:
    return lambda rng: rng.standard_normal(shape, np.float32)


# Each count lists the sums of the forward pass in order, and doubles them for the backward pass.
# A normalization has two: the mean and the variance.
MODELS = {
    "mlp": Model(mlp, _normal(16, 10), roundings=2 * (10 + 2 * 16 + 12 + 8 + 4)),
    "cnn": Model(
        cnn, _normal(4, 6, 6, 2), roundings=2 * (18 + 2 * 144 + 16 + 2 * 16 + 4 + 24 + 4 + 4)
    ),
    "transformer": Model(
        transformer,
        lambda rng: rng.integers(11, size=(2, 6), dtype=np.int32),
        roundings=2 * (2 * (2 * 8 + 8 + 4 + 6 + 6 + 8 + 2 * 8 + 8 + 16) + 2 * 8 + 8 + 11 + 12),
    ),
    "lstm": Model(lstm, _normal(5, 4, 3), roundings=2 * (9 + 5 * 12 + 6 + 4 + 20)),
    "resnet": Model(
        resnet,
        _normal(4, 12, 12, 3),
        roundings=2 * (27 + 2 * 144 + 4 * (36 + 2 * 36) + 36 + 3 * 72 + 4 * 2 * 16 + 4 + 8 + 4 + 4),
    ),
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
