"""Records what JAX and Optax give for the operations' samples, and for their gradients.

JAX computes in float64 on the samples' float32 values, so that only the last rounding counts.
That takes minutes for all of them: name operations on the command line to record only those anew.
"""

import math
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend.random import threefry2x32_p

from refnn.conformance import vectors
from refnn.conformance.operations import recorded
from refnn.conformance.operations.makers import Data, ordinary
from refnn.conformance.operations.recipes import RECIPES
from refnn.conformance.operations.samples import Sample
from refnn.core.dtypes import Shape


def _floor_divide(x: Any, y: Any) -> Any:
    return x // y if _is_float(x) else jnp.where(y == 0, 0, x // y)  # a stated difference


def _is_float(x: Any) -> bool:
    return bool(x.dtype.kind == "f")


def _scatter(method: str) -> Callable[..., Any]:
    return lambda x, updates, *indices: getattr(x.at[indices], method)(updates)


def _orthonormalize(x: Any) -> Any:
    q, r = jnp.linalg.qr(x)
    return q * jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))[..., None, :]


def _threefry(key: Any, counter: Any) -> Any:
    cipher: Any = threefry2x32_p
    words = jnp.broadcast_arrays(key[..., 0], key[..., 1], jnp.uint32(0), counter)
    return jnp.stack(cipher.bind(*words), axis=-1)


def _xnor_matmul(x: Any, w: Any, size: int, columns: int) -> Any:
    x, w = (2 * jnp.unpackbits(a, axis=-1, bitorder="little").astype("int32") - 1 for a in (x, w))
    return x[..., :size] @ w[: len(x) * columns * size].reshape(len(x), columns, size).mT


def _cross_entropy(logits: Any, labels: Any) -> Any:
    picked = jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels]
    return -picked, jax.nn.softmax(logits)


def _batch_norm(x: Any, scale: Any, offset: Any, eps: float) -> Any:
    mean, variance = x.mean(0), x.var(0)
    return jax.nn.standardize(x, 0, mean, variance, eps) * scale + offset, mean, variance


def _layer_norm(x: Any, scale: Any, offset: Any, eps: float) -> Any:
    standard, mean, variance = _batch_norm(x.T, 1, 0, eps)
    return standard.T * scale + offset, mean, variance


def _attention(q: Any, k: Any, v: Any, mask: Any, scale: float) -> Any:
    # `jax.nn.dot_product_attention` would take the softmax in float32, and keep the weights.
    weights = jax.nn.softmax(jnp.where(mask, q @ k.mT * scale, -1e30))
    return weights @ v, weights


def _dropout(x: Any, key: Any, rate: float) -> Any:
    keep_rate = np.float32(1 - rate)  # as JAX rounds it when it computes in float32
    kept = jax.random.bernoulli(key, keep_rate, x.shape)
    return jnp.where(kept, x / keep_rate, 0), kept


def _conv(x: Any, w: Any, strides: Shape, dilation: Shape, groups: int) -> Any:
    axes = "DHW"[: len(strides)]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(x, w, strides, "VALID", None, dilation, layout, groups)


def _sum_pool(x: Any, window: Shape, strides: Shape) -> Any:
    return lax.reduce_window(x, x.dtype.type(0), lax.add, window, strides, "VALID")


def _max_pool(x: Any, window: Shape, strides: Shape) -> Any:
    least = x.dtype.type(-np.inf if _is_float(x) else np.iinfo(x.dtype).min)
    y = lax.reduce_window(x, least, lax.max, window, strides, "VALID")
    return jnp.where(jnp.isnan(y), lax.stop_gradient(y), y)  # a stated difference


def _transposed(linear: Callable[[Any], Any], shape: Shape, g: Any) -> Any:
    if _is_float(g):
        return jax.linear_transpose(linear, jnp.zeros(shape, g.dtype))(g)[0]
    # JAX gives integers no cotangents, so spell the function out as a matrix.
    units = np.eye(math.prod(shape), dtype=g.dtype).reshape(-1, *shape)
    return jnp.tensordot(jax.vmap(linear)(units), g, g.ndim).reshape(shape)


def _adam(g: Any, mu: Any, nu: Any, *corrections: Any, **params: float) -> Any:
    mu = optax.tree.update_moment(g, mu, params["b1"], 1)
    nu = optax.tree.update_moment(g, nu, params["b2"], 2)
    spread = jnp.sqrt(nu / corrections[1] + params["eps_root"]) + params["eps"]
    return mu / corrections[0] / spread, mu, nu


# The operations that aren't the function of the same name in `jax.numpy`.
IN_JAX: dict[str, Callable[..., Any]] = {
    "adam_update": _adam,
    "argmax": lambda x, axis, dtype: jnp.argmax(x, axis),
    "argmin": lambda x, axis, dtype: jnp.argmin(x, axis),
    "argsort": lambda x, dtype: jnp.argsort(x, stable=True),
    "attention": _attention,
    "batch_norm": _batch_norm,
    "bitcast": lambda x, dtype: lax.bitcast_convert_type(x, dtype),
    "broadcast": jnp.broadcast_to,
    "cast": lambda x, dtype: x.astype(dtype),
    "concatenate": lambda *parts, axis: jnp.concatenate(parts, axis),
    "conv": _conv,
    "conv_input_grad": lambda g, w, shape, **p: _transposed(lambda x: _conv(x, w, **p), shape, g),
    "conv_weight_grad": lambda x, g, shape, **p: _transposed(lambda w: _conv(x, w, **p), shape, g),
    "dropout": _dropout,
    "erf": lax.erf,
    "erfinv": lax.erf_inv,
    "floor_divide": _floor_divide,
    "gather": lambda x, *indices: x[tuple(i.astype(int) for i in indices)],
    "gelu": jax.nn.gelu,
    "iota": lambda size, dtype: lax.iota(dtype, size),
    "layer_norm": _layer_norm,
    "max": lambda x, axes, keepdims: jnp.max(x, axes, keepdims=keepdims),
    "max_pool": _max_pool,
    "min": lambda x, axes, keepdims: jnp.min(x, axes, keepdims=keepdims),
    "orthonormalize": _orthonormalize,
    "pack_bits": lambda x: jnp.packbits(x, axis=-1, bitorder="little"),
    "relu": lambda x: jnp.where(jnp.isnan(x), x, jax.nn.relu(x)),  # a stated difference
    "rsqrt": lax.rsqrt,
    "scatter_add": _scatter("add"),
    "scatter_max": _scatter("max"),
    "scatter_min": _scatter("min"),
    "scatter_set": _scatter("set"),
    "sigmoid": jax.nn.sigmoid,
    "slice": lambda x, ranges: x[np.ix_(*ranges)],
    "softmax": jax.nn.softmax,
    "softmax_cross_entropy": _cross_entropy,
    "sum": lambda x, axes, keepdims: jnp.sum(x, axes, keepdims=keepdims),
    "sum_pool": _sum_pool,
    "sum_pool_grad": lambda g, shape, **p: _transposed(lambda x: _sum_pool(x, **p), shape, g),
    "threefry": _threefry,
    "unslice": lambda x, shape, ranges: jnp.zeros(shape, x.dtype).at[np.ix_(*ranges)].set(x),
    "xnor_matmul": _xnor_matmul,
}


@np.errstate(over="ignore")
def _record(sample: Sample, with_gradient: bool) -> dict[str, list[Data]]:
    name = sample.op.name
    function = IN_JAX.get(name) or getattr(jnp, name)
    floats = [i for i, x in enumerate(sample.args) if _is_float(x)]
    wide = np.float32 if name in ("bitcast", "nextafter") else np.float64

    def run(*values: Any) -> list[Any]:
        replaced = dict(zip(floats, values, strict=True))
        args = [jnp.asarray(replaced.get(i, x)) for i, x in enumerate(sample.args)]
        return list(jax.tree.leaves(function(*args, **sample.params)))

    values = [sample.args[i].astype(wide) for i in floats]
    found = {"x": list(sample.args), "y": run(*values)}
    first = found["y"][0]
    if with_gradient and floats and first.dtype == np.float64:
        dtype = sample.params.get("dtype", np.dtype(np.float32))
        cotangent = ordinary(first.shape)(np.random.default_rng(0), dtype)
        _, backward = jax.vjp(lambda *xs: run(*xs)[0], *values)
        gradients = [np.asarray(g) for g in backward(cotangent.astype(wide))]
        if name in ("scatter_max", "scatter_min"):  # JAX's rule leaves 4e-16 where 0 is meant
            gradients = [g.round(12) for g in gradients]
        found |= {"dy": [cotangent], "dx": [g.astype(np.float32) for g in gradients]}
    if "dtype" not in sample.params:
        found["y"] = [
            y.astype(np.float32) if _is_float(y) else y for y in map(np.array, found["y"])
        ]
    return found


# Their edge samples show a convention for ties or kinks, or that large values do no harm.
GRADIENT_AT_EDGES = {"abs", "batch_norm", "gelu", "max", "maximum", "min", "minimum", "relu"}
GRADIENT_AT_EDGES |= {"scatter_max", "scatter_min", "scatter_set", "softmax", "where"}
GRADIENT_AT_EDGES |= {"attention", "dropout", "layer_norm", "max_pool", "softmax_cross_entropy"}


def main(names: Sequence[str] = ()) -> None:
    old = vectors.load("operations") if names else {}
    arrays = {key: x for key, x in old.items() if key.partition("/")[0] not in names}
    with jax.enable_x64():
        for name in names or RECIPES:
            for key, sample in recorded.chosen(name):
                wanted = "ordinary" in key or name in GRADIENT_AT_EDGES
                found = _record(sample, wanted and recorded.differentiable(name))
                arrays |= {f"{key}/{k}{i}": x for k, xs in found.items() for i, x in enumerate(xs)}
    vectors.save("operations", arrays, {name: version(name) for name in ("jax", "optax")})


if __name__ == "__main__":
    main(sys.argv[1:])
