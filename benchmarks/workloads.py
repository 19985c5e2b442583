"""Four models, each written for refnn or Haiku and for PyTorch, as a training step with Adam."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Step = Callable[[], float]

CLASSES, HEADS, VOCABULARY = 10, 4, 256


class Workload(NamedTuple):
    """A model and its size. `_replace` gives it another."""

    kind: str  # "mlp", "cnn" or "transformer"
    batch: int
    extent: int  # of one example: its features, the side of its image, or its tokens
    width: int
    depth: int  # hidden layers, pairs of convolutions, or blocks

    def stages(self) -> list[tuple[int, bool]]:
        """For a cnn: the channels of each convolution, and whether pooling follows it."""
        return [(self.width * k, i == 0) for k in (1, 2) for i in range(self.depth)]


WORKLOADS = {
    "mlp-small": Workload("mlp", batch=32, extent=64, width=64, depth=2),
    "mlp": Workload("mlp", batch=128, extent=784, width=512, depth=2),
    "cnn": Workload("cnn", batch=64, extent=28, width=32, depth=1),
    "transformer": Workload("transformer", batch=16, extent=64, width=128, depth=2),
}


def batches(work: Workload) -> list[tuple[Any, Any]]:
    """Fixed random inputs and labels. Images have their channels last."""
    rng = np.random.default_rng(0)
    if work.kind == "transformer":
        pairs = rng.integers(VOCABULARY, size=(16, 2, work.batch, work.extent), dtype=np.int32)
        return [(tokens, labels) for tokens, labels in pairs]
    example = (work.extent, work.extent, 1) if work.kind == "cnn" else (work.extent,)
    inputs = rng.standard_normal((16, work.batch, *example), np.float32)
    return list(zip(inputs, rng.integers(CLASSES, size=(16, work.batch), dtype=np.int32)))


def haiku_model(work: Workload, hk: Any, jax: Any) -> Callable[[Any], Any]:
    """The forward function. refnn can play the part of both `hk` and `jax`."""
    width = work.width

    def mlp(x: Any) -> Any:
        return hk.nets.MLP([*[width] * work.depth, CLASSES])(x)

    def cnn(x: Any) -> Any:
        for channels, pooled in work.stages():
            x = hk.Conv2D(channels, 3, with_bias=False)(x)
            x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(x, is_training=True))
            x = hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") if pooled else x
        return hk.Linear(CLASSES)(hk.Flatten()(x))

    def transformer(tokens: Any) -> Any:
        small, init = hk.initializers.RandomNormal(0.02), hk.initializers.VarianceScaling()
        places = hk.get_parameter("places", (work.extent, width), init=small)
        x = hk.Embed(VOCABULARY, width)(tokens) + places
        causal = jax.numpy.tril(jax.numpy.ones((1, 1, work.extent, work.extent), bool))
        for _ in range(work.depth):
            h = hk.LayerNorm(-1, True, True)(x)
            x = x + hk.MultiHeadAttention(HEADS, width // HEADS, w_init=init)(h, h, h, causal)
            h = hk.Linear(4 * width)(hk.LayerNorm(-1, True, True)(x))
            x = x + hk.Linear(width)(jax.nn.gelu(h))
        return hk.Linear(VOCABULARY)(hk.LayerNorm(-1, True, True)(x))

    return {"mlp": mlp, "cnn": cnn, "transformer": transformer}[work.kind]


def _training(work: Workload, forward: Any, hk: Any, jax: Any, optax: Any, jit: Any) -> Step:
    model = hk.without_apply_rng(hk.transform_with_state(forward))
    data = jax.tree.map(jax.numpy.asarray, batches(work))
    optimizer = optax.adam(1e-3)
    params, state = model.init(jax.random.PRNGKey(0), data[0][0])
    carry, stream = (params, state, optimizer.init(params)), itertools.cycle(data)

    def objective(params: Any, state: Any, x: Any, y: Any) -> Any:
        logits, state = model.apply(params, state, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

    @jit
    def update(carry: Any, x: Any, y: Any) -> Any:
        params, state, moments = carry
        (loss, state), grads = jax.value_and_grad(objective, has_aux=True)(params, state, x, y)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), state, moments), loss

    def step() -> float:
        nonlocal carry
        carry, loss = update(carry, *next(stream))
        return float(loss)

    return step


def refnn_step(work: Workload, policy: str | None = None, jit: bool = True) -> Step:
    import refnn

    plain = haiku_model(work, refnn, refnn)

    def under_policy(x: Any) -> Any:
        network = refnn.to_module(plain)
        with refnn.mixed_precision.push_policy(network, refnn.mixed_precision.parse_policy(policy)):
            return network()(x)

    forward = under_policy if policy else plain
    return _training(work, forward, refnn, refnn, refnn.optim, refnn.jit if jit else lambda f: f)


def haiku_step(work: Workload) -> Step:
    import haiku
    import jax
    import optax

    return _training(work, haiku_model(work, haiku, jax), haiku, jax, optax, jax.jit)


def torch_model(work: Workload) -> Any:
    import torch
    from torch import nn

    width = work.width

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.out = nn.Linear(width, width)
            self.mlp = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU("tanh"),
                nn.Linear(4 * width, width),
            )

        def forward(self, x: Any) -> Any:
            q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class Embed(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.places = nn.Parameter(0.02 * torch.randn(work.extent, width))
            self.tokens = nn.Embedding(VOCABULARY, width)

        def forward(self, tokens: Any) -> Any:
            return self.tokens(tokens) + self.places

    if work.kind == "transformer":
        blocks = [Block() for _ in range(work.depth)]
        return nn.Sequential(Embed(), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
    layers: list[Any] = []
    if work.kind == "mlp":
        for before in [work.extent, *[width] * (work.depth - 1)]:
            layers += [nn.Linear(before, width), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(width, CLASSES))
    before = 1
    for after, pooled in work.stages():
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), *[nn.MaxPool2d(2)] * pooled]
        before = after
    head = nn.Linear((work.extent // 4) ** 2 * before, CLASSES)
    return nn.Sequential(*layers, nn.Flatten(), head)


def torch_step(work: Workload, device: str = "cpu", tuned: bool = False) -> Step:
    """PyTorch eager with its defaults, or `tuned` with fused Adam and channels last."""
    import torch

    torch.manual_seed(0)
    model, tensor = torch_model(work).to(device), functools.partial(torch.tensor, device=device)
    data = [(tensor(x), tensor(y).long().flatten()) for x, y in batches(work)]
    if work.kind == "cnn":
        layout = torch.channels_last if tuned else torch.contiguous_format
        model.to(memory_format=layout)
        data = [(x.permute(0, 3, 1, 2).clone(memory_format=layout), y) for x, y in data]
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=tuned or None)
    stream = itertools.cycle(data)

    def step() -> float:
        x, y = next(stream)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step
