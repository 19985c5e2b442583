"""Four models, each written for refnn and for PyTorch, as a training step with Adam."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

Step = Callable[[], float]

NAMES = ("mlp-small", "mlp", "cnn", "transformer")
MLPS = {"mlp-small": (32, (64, 64, 64, 10)), "mlp": (128, (784, 512, 512, 10))}  # batch, widths
VOCAB, SEQUENCE, WIDTH, HEADS, HIDDEN, BLOCKS = 256, 64, 128, 4, 512, 2


def batches(name: str) -> list[tuple[Any, Any]]:
    """Fixed random inputs and labels. Images have their channels last."""
    rng = np.random.default_rng(0)
    if name == "transformer":
        pairs = rng.integers(VOCAB, size=(16, 2, 16, SEQUENCE), dtype=np.int32)
        return [(tokens, labels) for tokens, labels in pairs]
    shape = (64, 28, 28, 1) if name == "cnn" else (MLPS[name][0], MLPS[name][1][0])
    return [
        (rng.standard_normal(shape, np.float32), rng.integers(10, size=shape[0], dtype=np.int32))
        for _ in range(16)
    ]


def refnn_model(name: str) -> Callable[[Any], Any]:
    import refnn as hk

    def cnn(x: Any) -> Any:
        for channels in (32, 64):
            x = hk.Conv2D(channels, 3, with_bias=False)(x)
            x = hk.nn.relu(hk.BatchNorm(True, True, 0.9)(x, is_training=True))
            x = hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return hk.Linear(10)(hk.Flatten()(x))

    def transformer(tokens: Any) -> Any:
        small, init = hk.initializers.RandomNormal(0.02), hk.initializers.VarianceScaling()
        x = hk.Embed(VOCAB, WIDTH)(tokens) + hk.get_parameter("at", (SEQUENCE, WIDTH), init=small)
        causal = hk.numpy.tril(hk.numpy.ones((1, 1, SEQUENCE, SEQUENCE), bool))
        for _ in range(BLOCKS):
            h = hk.LayerNorm(-1, True, True)(x)
            x = x + hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=init)(h, h, h, causal)
            h = hk.Linear(HIDDEN)(hk.LayerNorm(-1, True, True)(x))
            x = x + hk.Linear(WIDTH)(hk.nn.gelu(h))
        return hk.Linear(VOCAB)(hk.LayerNorm(-1, True, True)(x))

    def mlp(x: Any) -> Any:
        return hk.nets.MLP(MLPS[name][1][1:])(x)

    return {"cnn": cnn, "transformer": transformer}.get(name, mlp)


def refnn_step(name: str, policy: str | None = None) -> Step:
    import refnn
    from refnn import optim

    def forward(x: Any) -> Any:
        if policy is None:
            return refnn_model(name)(x)
        network = refnn.to_module(refnn_model(name))
        with refnn.mixed_precision.push_policy(network, refnn.mixed_precision.parse_policy(policy)):
            return network()(x)

    model = refnn.without_apply_rng(refnn.transform_with_state(forward))
    data = refnn.tree.map(refnn.numpy.asarray, batches(name))
    optimizer = optim.adam(1e-3)
    params, state = model.init(0, data[0][0])
    carry, stream = (params, state, optimizer.init(params)), itertools.cycle(data)

    def objective(params: Any, state: Any, x: Any, y: Any) -> Any:
        logits, state = model.apply(params, state, x)
        return optim.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

    @refnn.jit
    def update(carry: Any, x: Any, y: Any) -> Any:
        params, state, moments = carry
        (loss, state), grads = refnn.value_and_grad(objective, has_aux=True)(params, state, x, y)
        updates, moments = optimizer.update(grads, moments)
        return (optim.apply_updates(params, updates), state, moments), loss

    def step() -> float:
        nonlocal carry
        carry, loss = update(carry, *next(stream))
        return float(loss)

    return step


def torch_model(name: str) -> Any:
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
            self.out = nn.Linear(WIDTH, WIDTH)
            self.mlp = nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, HIDDEN),
                nn.GELU("tanh"),
                nn.Linear(HIDDEN, WIDTH),
            )

        def forward(self, x: Any) -> Any:
            q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class Embed(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.at = nn.Parameter(0.02 * torch.randn(SEQUENCE, WIDTH))
            self.tokens = nn.Embedding(VOCAB, WIDTH)

        def forward(self, tokens: Any) -> Any:
            return self.tokens(tokens) + self.at

    def stage(before: int, after: int) -> Any:
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    if name == "transformer":
        blocks = [Block() for _ in range(BLOCKS)]
        return nn.Sequential(Embed(), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB))
    if name == "cnn":
        return nn.Sequential(*stage(1, 32), *stage(32, 64), nn.Flatten(), nn.Linear(7 * 7 * 64, 10))
    a, b, c, d = MLPS[name][1]
    return nn.Sequential(nn.Linear(a, b), nn.ReLU(), nn.Linear(b, c), nn.ReLU(), nn.Linear(c, d))


def torch_step(name: str) -> Step:
    import torch

    torch.manual_seed(0)
    model = torch_model(name)
    data = [(torch.from_numpy(x), torch.from_numpy(y).long().flatten()) for x, y in batches(name)]
    if name == "cnn":
        data = [
            (x.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format), y) for x, y in data
        ]
    optimizer, stream = torch.optim.Adam(model.parameters(), 1e-3), itertools.cycle(data)

    def step() -> float:
        x, y = next(stream)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step
