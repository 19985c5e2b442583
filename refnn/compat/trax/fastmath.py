"""What `trax.fastmath` has besides JAX's functions.

Its trees are lists, tuples and dicts alone, and a dict keeps its own order, unlike in `refnn.tree`.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import numpy as np

import refnn
from refnn import Array
from refnn import numpy as jnp
from refnn import stack as tl
from refnn.compat.jax.settings import config
from refnn.core.typing import ArrayLike, Function, PyTree
from refnn.stack.shapes import abstract

__all__ = [
    "Backend", "abstract_eval", "avg_pool", "backend_name", "conv", "custom_vjp", "disable_jit",
    "index_add", "index_max", "index_min", "index_update", "is_backend", "max_pool", "nested_map",
    "nested_map_multiarg", "nested_stack", "nested_zip", "set_backend", "sum_pool", "tree_flatten",
    "tree_leaves", "tree_unflatten", "use_backend",
]  # fmt: skip


class Backend(enum.Enum):
    """Trax's array libraries. refnn stands in for JAX."""

    JAX = "jax"
    TFNP = "tensorflow-numpy"
    NUMPY = "numpy"


def backend_name() -> str:
    """Always "jax"."""
    return Backend.JAX.value


def is_backend(backend_: Backend) -> bool:
    """Say whether this is JAX."""
    return backend_ is Backend.JAX


def set_backend(name: Backend | str | None) -> None:
    """Accept JAX. The others have other random numbers, and raise NotImplementedError."""
    if name is not None and Backend(name) is not Backend.JAX:
        raise NotImplementedError(f"refnn stands in for Trax's backend 'jax' only, not {name!r}.")


@contextmanager
def use_backend(name: Backend | str) -> Iterator[None]:
    """`set_backend` for a block."""
    set_backend(name)
    yield


def disable_jit() -> None:
    """Make `jit` simply call its function, from now on."""
    config.update("jax_disable_jit", True)


def abstract_eval(f: Function) -> Function:
    """Return a function from signatures of `f`'s arguments to the signature of its result."""
    return lambda *a, **k: tl.signature(refnn.eval_shape(f, *abstract(a), **abstract(k)))


def custom_vjp(
    f: Function, f_fwd: Function, f_bwd: Function, nondiff_argnums: Sequence[int] = ()
) -> Function:
    """`jax.custom_vjp` in one call. `f_bwd` answers for every argument, even `nondiff_argnums`."""

    def backward(residuals: PyTree, cotangent: PyTree) -> tuple[PyTree, ...]:
        gradients = enumerate(f_bwd(residuals, cotangent))
        return tuple(None if i in nondiff_argnums else g for i, g in gradients)

    rule = refnn.custom_vjp(f)
    rule.defvjp(f_fwd, backward)
    return rule


def conv(
    inp: Array,
    fltr: Array,
    window_strides: Sequence[int],
    padding: str,
    dimension_numbers: Sequence[str],
    filter_dilation: Sequence[int] | None = None,
) -> Array:
    """`lax.conv_general_dilated`, with the input not dilated."""
    return refnn.lax.conv_general_dilated(
        inp, fltr, window_strides, padding, None, filter_dilation, dimension_numbers
    )


def _pooling(layer: Callable[..., tl.Layer]) -> Function:
    return lambda x, pool_size, strides, padding: layer(pool_size, strides, padding)(x)


def _updating(method: str) -> Callable[[ArrayLike, PyTree, ArrayLike], Array]:
    return lambda x, idx, y: getattr(jnp.asarray(x).at[idx], method)(y)


max_pool, avg_pool, sum_pool = map(_pooling, (tl.MaxPool, tl.AvgPool, tl.SumPool))
index_update, index_add, index_min, index_max = map(_updating, ("set", "add", "min", "max"))


def _children(node: PyTree) -> list[PyTree] | None:
    if isinstance(node, dict):
        return list(node.values())
    return list(node) if isinstance(node, list | tuple) else None


def _rebuilt(node: PyTree, children: list[PyTree]) -> PyTree:
    if isinstance(node, dict):
        return dict(zip(node, children))
    return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)


def _height(node: PyTree) -> int:
    children = _children(node)
    return 0 if children is None else 1 + max(map(_height, children), default=0)


def nested_map(f: Function, obj: PyTree, level: int = 0, ignore_nones: bool = True) -> PyTree:
    """Apply `f` to the leaves, or to the containers that stand `level` above them."""
    children = _children(obj)
    if children is None or (level and _height(obj) == level):
        return None if obj is None and ignore_nones else f(obj)
    return _rebuilt(obj, [nested_map(f, child, level, ignore_nones) for child in children])


def nested_map_multiarg(f: Function, *objs: PyTree, ignore_nones: bool = True) -> PyTree:
    """Apply `f` to the leaves that stand in the same place of each tree."""
    first = objs[0]
    if _children(first) is None:
        return None if first is None and ignore_nones else f(*objs)
    places = first if isinstance(first, dict) else range(len(first))
    if any(len(obj) != len(first) for obj in objs):
        raise ValueError(f"The trees must nest alike, but have {[len(x) for x in objs]} entries.")
    rows = [[obj[place] for obj in objs] for place in places]
    return _rebuilt(first, [nested_map_multiarg(f, *x, ignore_nones=ignore_nones) for x in rows])


def _transposed(f: Function, objs: Sequence[PyTree]) -> PyTree:
    joined = nested_map_multiarg(lambda *leaves: f(leaves), *objs, ignore_nones=False)
    return list(joined) if isinstance(objs[0], list | tuple) and type(joined) is tuple else joined


def nested_zip(objs: Sequence[PyTree]) -> PyTree:
    """From several trees to one, whose leaves are tuples."""
    return _transposed(tuple, objs)


def nested_stack(objs: Sequence[PyTree], axis: int = 0, np_module: ModuleType = np) -> PyTree:
    """From several trees to one, whose leaves are stacked along `axis`."""
    return _transposed(lambda leaves: np_module.stack(leaves, axis=axis), objs)


def tree_flatten(tree: PyTree) -> list[PyTree]:
    """The leaves, None included."""
    children = _children(tree)
    return [tree] if children is None else [x for child in children for x in tree_flatten(child)]


def tree_leaves(tree: PyTree, ignore_nones: bool = True) -> list[PyTree]:
    """The leaves."""
    return [x for x in tree_flatten(tree) if x is not None or not ignore_nones]


def tree_unflatten(
    flat: Sequence[PyTree], tree: PyTree, copy_from_tree: Sequence[PyTree] | None = None
) -> tuple[PyTree, Sequence[PyTree]]:
    """Return `tree` with leaves from `flat`, and the rest of `flat`.

    None stays in its place if `copy_from_tree` has it, and so does whatever has no leaves.
    """
    keeps_none = any(x is None for x in copy_from_tree or ())
    count = len(tree_leaves(tree, keeps_none))
    if len(flat) < count:
        raise ValueError(f"The tree has {count} leaves, but only {len(flat)} were given.")
    leaves = iter(flat)
    return nested_map(lambda _: next(leaves), tree, ignore_nones=keeps_none), flat[count:]
