"""Whole networks of stack layers, written once for any framework with the names of Trax and JAX.

`recording/stack_models.py` runs them on the real ones, and `test_stack_models.py` holds a backend
to what that recorded. To add one, write its layers, list it in `MODELS`, and record it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

SEED, CLASSES = 42, 5
# Decoding takes the sequence in these pieces: a prompt, and then a token at a time.
PIECES = [slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 6)]


@dataclass(frozen=True)
class Model:
    """A classifier. `build(tl, mode)` gives a layer that returns logits `[..., CLASSES]`.

    `roundings` is counted as in `models.py`. If it `decodes`, it is also run in mode "predict".
    """

    build: Callable[[Any, str], Any]
    make_input: Callable[[np.random.Generator], Any]
    roundings: int
    decodes: bool = False


def mlp(tl: Any, mode: str) -> Any:
    return tl.Serial(
        tl.Dense(12),
        tl.BatchNorm(axis=(0,), momentum=0.9, mode=mode),
        tl.Relu(),
        tl.Dropout(0.25, mode=mode),
        tl.Residual(tl.Dense(12, use_bias=False), tl.Tanh()),
        tl.Dense(CLASSES),
    )


def cnn(tl: Any, mode: str) -> Any:
    return tl.Serial(
        [tl.Conv(4, (3, 3), padding="SAME"), tl.BatchNorm(momentum=0.9, mode=mode), tl.Relu()],
        tl.MaxPool(strides=(2, 2)),
        [tl.Conv(6, (2, 2)), tl.LeakyRelu(0.1), tl.AvgPool(padding="SAME")],
        [tl.Flatten(), tl.Dense(CLASSES)],
    )


def transformer(tl: Any, mode: str) -> Any:
    def block() -> Any:
        attention = tl.CausalAttention(8, 2, dropout=0.25, max_inference_length=7, mode=mode)
        feed_forward = [tl.Dense(16), tl.FastGelu(), tl.Dense(8)]
        return [
            tl.Residual(tl.LayerNorm(), attention, tl.Dropout(0.25, shared_axes=[-2], mode=mode)),
            tl.Residual(tl.LayerNorm(), feed_forward),
        ]

    return tl.Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(CLASSES, 8),
        tl.PositionalEncoding(max_len=7, dropout=0.25, mode=mode),
        [block(), block()],
        [tl.LayerNorm(), tl.Dense(CLASSES)],
    )


def lstm(tl: Any, mode: str) -> Any:
    return tl.Serial(
        tl.Embedding(CLASSES, 6),
        [tl.LSTM(6, mode=mode), tl.Dropout(0.25, mode=mode), tl.GRU(6, mode=mode)],
        tl.Dense(CLASSES),
    )


def _normal(*shape: int) -> Callable[[np.random.Generator], Any]:
    return lambda rng: rng.standard_normal(shape, np.float32)


def _tokens(rng: np.random.Generator) -> Any:
    return rng.integers(CLASSES, size=(2, 6), dtype=np.int32)


MODELS = {
    "mlp": Model(mlp, _normal(16, 10), roundings=2 * (10 + 2 * 16 + 12 + 12 + 5 + 16)),
    "cnn": Model(cnn, _normal(4, 6, 6, 2), roundings=2 * (18 + 2 * 144 + 16 + 4 + 24 + 5 + 4)),
    "transformer": Model(
        transformer,
        _tokens,
        roundings=2 * (2 * (2 * 8 + 8 + 4 + 6 + 6 + 8 + 2 * 8 + 8 + 16) + 2 * 8 + 8 + 5 + 12),
        decodes=True,
    ),
    "lstm": Model(lstm, _tokens, roundings=2 * (12 + 6 * 2 * 12 + 6 + 5 + 12), decodes=True),
}


class Run:
    """What a framework makes of a model on the input `x`. `wrap` wraps each pure function."""

    def __init__(
        self, model: Model, tl: Any, jax: Any, x: Any, wrap: Callable[[Any], Any] = lambda f: f
    ) -> None:
        self.model, self.tl, self.jax, self.x, self.wrap = model, tl, jax, x, wrap
        self.init_key, self.key = jax.random.PRNGKey(SEED), jax.random.PRNGKey(SEED + 1)

    def initialized(self, mode: str) -> Any:
        network = self.model.build(self.tl, mode)
        network.init(self.tl.signature(self.x), rng=self.init_key)
        return network

    def train(self, weights: Any, labels: Any) -> dict[str, Any]:
        """The results of one pass in mode "train", from the initial state."""
        network = self.initialized("train")

        def objective(weights: Any) -> tuple[Any, dict[str, Any]]:
            logits, state = network.pure_fn(self.x, weights, network.state, self.key)
            loss = self.tl.CategoryCrossEntropy()((logits, labels))
            return loss, {"outputs": (logits, loss), "state": state}

        gradients, results = self.wrap(self.jax.grad(objective, has_aux=True))(weights)
        return {**results, "gradients": gradients}

    def evaluate(self, weights: Any, state: Any) -> Any:
        """The logits in mode "eval"."""
        return self.wrap(self.initialized("eval").pure_fn)(self.x, weights, state, self.key)[0]

    def decode(self, weights: Any) -> dict[str, Any]:
        """The logits of each of the `PIECES` in mode "predict", and the state after the last."""
        network = self.initialized("predict")
        step, state, logits = self.wrap(network.pure_fn), network.state, []
        for piece in PIECES:
            y, state = step(self.x[:, piece], weights, state, self.key)
            logits.append(y)
        return {"logits": tuple(logits), "state": state}


def outline(tree: Any) -> str:
    """Write out how the tuples and dicts of `tree` nest, empty ones too, and each array's type."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key}: {outline(tree[key])}" for key in sorted(tree)) + "}"
    if isinstance(tree, tuple | list):
        return "(" + ", ".join(map(outline, tree)) + ")"
    return f"{np.asarray(tree).dtype}{list(np.shape(tree))}"


def by_path(tree: Any, path: str) -> dict[str, Any]:
    """Name each array by `path` and the keys and indices that lead to it, joined with colons."""
    if not isinstance(tree, dict | tuple | list):
        return {path: tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {
        name: x for key, child in children for name, x in by_path(child, f"{path}:{key}").items()
    }
