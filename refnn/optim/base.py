"""An optimizer is two pure functions: one makes a state, and one turns gradients into updates.

The updates have the form of the gradients, so one transformation can feed the next. 16-bit floats
are only for storage: a state is kept in float32, and an update is computed in it and rounded once.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from refnn import numpy as jnp
from refnn import ops, tree
from refnn.core.array import Array
from refnn.core.dtypes import FLOAT32, accumulator
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, PyTree
from refnn.ops.elementwise import to_dtype, widened

OptState: TypeAlias = PyTree
"""An optimizer's state: a tree of arrays."""


class GradientTransformation(NamedTuple):
    """`init(params) -> state`, and `update(updates, state, params=None) -> (updates, state)`."""

    init: Callable[[PyTree], OptState]
    update: Callable[..., tuple[PyTree, OptState]]


class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


class MaskedState(NamedTuple):
    inner_state: OptState


class MaskedNode(NamedTuple):
    """Stands in for what a mask hides. It has no leaves, so transformations pass over it."""


@tree.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rounded:
    """An update that is meant to land on whole numbers, so a near miss is rounded.

    A plain array won't do: for many a float `w`, no float `step` makes `w + step` exactly -1.
    """

    step: Array
    __array_ufunc__ = None  # so that adding this to a NumPy array comes here too

    def __radd__(self, parameter: ArrayLike) -> Array:
        return self.landing(jnp.add(parameter, self.step))

    def landing(self, total: Array) -> Array:
        """Undo rounding errors and nothing more, since the step may have been scaled on its way."""
        whole, error = jnp.round(total), 2 * float(jnp.finfo(total.dtype).eps) * abs(self.step)
        return jnp.where(abs(total - whole) <= error, whole, total)


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add each update to its parameter, which keeps its dtype.

    Trees that differ in structure or in a leaf's shape raise ValueError.

    >>> apply_updates({"w": jnp.ones(2)}, {"w": jnp.array([0.5, -1.0])})
    {'w': Array([1.5, 0. ], dtype=float32)}
    """
    leaves, structure = tree.flatten(updates, _is_rounded)
    rows = zip_leaves(structure, [u.step if type(u) is Rounded else u for u in leaves], params)
    results = []
    for update, (step, p) in zip(leaves, rows):
        usual = p.type.dtype is step.type.dtype is FLOAT32  # so there is nothing to promote
        total = ops.add(p, step) if usual else to_dtype(jnp.add(p, step), p.dtype)
        results.append(update.landing(total) if type(update) is Rounded else total)
    return structure.unflatten(results)


def _is_rounded(update: object) -> bool:
    return isinstance(update, Rounded)


def _steps(updates: PyTree) -> PyTree:
    return tree.map(lambda u: u.step if _is_rounded(u) else u, updates, is_leaf=_is_rounded)


def chain(*args: GradientTransformation) -> GradientTransformation:
    """Apply transformations one after another. The state is the tuple of their states.

    Each keyword argument of `update` goes to the parts whose own `update` takes it.
    """
    for part in args:
        check_transformation(part, "chain")

    def update(
        updates: PyTree, state: OptState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, OptState]:
        if not isinstance(state, tuple | list) or len(state) != len(args):
            raise wrong_state(state, f"a tuple of {len(args)} states")
        new_state = []
        for part, part_state in zip(args, state):
            taken = _taken_by(part, extra_args)
            updates, part_state = part.update(updates, part_state, params, **taken)
            new_state.append(part_state)
        return updates, tuple(new_state)

    return GradientTransformation(lambda params: tuple(part.init(params) for part in args), update)


def masked(
    inner: GradientTransformation, mask: PyTree, *, mask_compatible_extra_args: bool = False
) -> GradientTransformation:
    """Apply `inner` where `mask` is true. Other updates pass through as they are, not as zeros.

    `mask` is a tree of booleans, each of which covers a leaf or a whole subtree of the parameters,
    or a function from the parameters to such a tree. Keyword arguments of `update` are passed on as
    in `chain`. With `mask_compatible_extra_args`, those with the updates' structure are masked too.
    """
    check_transformation(inner, "masked")

    def flags_for(values: PyTree) -> PyTree:
        return mask(values) if callable(mask) else mask

    def visible(flags: PyTree, values: PyTree) -> PyTree:
        return tree.map(lambda on, value: value if on else MaskedNode(), flags, values)

    def init(params: PyTree) -> MaskedState:
        return MaskedState(inner.init(visible(flags_for(params), params)))

    def update(
        updates: PyTree, state: MaskedState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, MaskedState]:
        check_state(state, MaskedState)
        flags = flags_for(_steps(updates))
        params = None if params is None else visible(flags, params)
        taken = _taken_by(inner, extra_args)
        for name, value in taken.items():
            if mask_compatible_extra_args and tree.structure(value) == tree.structure(updates):
                taken[name] = visible(flags, value)
        changed, inner_state = inner.update(
            visible(flags, updates), state.inner_state, params, **taken
        )
        merged = tree.map(lambda on, new, old: new if on else old, flags, changed, updates)
        return merged, MaskedState(inner_state)

    return GradientTransformation(init, update)


def _taken_by(part: GradientTransformation, extra_args: dict[str, PyTree]) -> dict[str, PyTree]:
    if not extra_args:
        return {}
    parameters = inspect.signature(part.update).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in extra_args.items() if takes_all or name in parameters}


def in_float32(inner: GradientTransformation) -> GradientTransformation:
    """Give `inner` 16-bit updates in float32, and round its results back to their dtypes.

    The update of a parameter that is known to be wider stays in float32.
    """

    @functools.wraps(inner.update)
    def update(
        updates: PyTree, state: OptState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, OptState]:
        given, structure = tree.flatten(updates)
        if not any(map(_is_narrow, given)):
            return inner.update(updates, state, params, **extra_args)
        wide = structure.unflatten([widened(jnp.asarray(g)) for g in given])
        wide, state = inner.update(wide, state, params, **extra_args)
        owners = tree.leaves(params)
        if len(owners) != len(given):  # none, or also those whose gradient is None
            owners = given
        rounded = [
            to_dtype(u, g.dtype) if _is_narrow(g) and _is_narrow(p) else u
            for u, g, p in zip(tree.leaves(wide), given, owners, strict=True)
        ]
        return structure.unflatten(rounded), state

    _INNER[update] = inner
    return GradientTransformation(inner.init, update)


def chain_in_float32(*parts: GradientTransformation) -> GradientTransformation:
    """A chain that widens 16-bit updates once, and rounds them at its end, not after every part."""
    return in_float32(chain(*[_INNER.get(part.update, part) for part in parts]))


# What `in_float32` wrapped, by the `update` that it made. `unwrap` strips other wrappers too.
_INNER: WeakKeyDictionary[Callable[..., object], GradientTransformation] = WeakKeyDictionary()


def _is_narrow(x: object) -> bool:
    dtype = x.type.dtype if type(x) is Array else getattr(x, "dtype", None)
    return dtype is not None and dtype.itemsize <= 2 and accumulator(dtype) != dtype


def stateless(transform: Callable[[PyTree, PyTree], PyTree]) -> GradientTransformation:
    """Make a transformation of a function from (updates, params) to updates."""

    def update(updates: PyTree, state: OptState, params: PyTree = None) -> tuple[PyTree, OptState]:
        if type(state) is not EmptyState and tree.leaves(state):
            raise wrong_state(state, "an EmptyState")
        return transform(updates, params), state

    return in_float32(GradientTransformation(lambda params: EmptyState(), update))


def map_updates(f: Callable[..., PyTree], updates: PyTree, *others: PyTree) -> PyTree:
    """Like `tree.map`, but `f` gets widened Arrays of one shape. An update may be a lone number."""
    leaves, structure = tree.flatten(updates)
    return structure.unflatten(
        [f(*map(widened, row)) for row in zip_leaves(structure, leaves, *others)]
    )


def zip_leaves(
    structure: tree.Structure, updates: list[ArrayLike], *others: PyTree
) -> list[Sequence[Array]]:
    """Pair each flat update with what the other trees hold in its place, as Arrays."""
    rows: list[PyTree] = []
    for row in zip(updates, *map(structure.flatten_up_to, others)):
        for x in row:
            if type(x) is not Array or x.type.shape != row[0].type.shape:
                row = _of_one_shape(row, structure, len(rows))
                break
        rows.append(row)
    return rows


def _of_one_shape(row: Sequence[ArrayLike], structure: tree.Structure, i: int) -> tuple[Array, ...]:
    update, *others = map(jnp.asarray, row)
    if others and not update.shape and others[0].shape:
        update = jnp.broadcast_to(update, others[0].shape)
    for other in others:
        if other.shape != update.shape:
            raise ShapeError(
                f"updates{tree.keystr(structure.paths()[i])} has the shape {update.shape}, but "
                f"its parameter has {other.shape}. Take the gradients, and call `init`, with the "
                "parameters that you are updating."
            )
    return update, *others


def unzipped(structure: tree.Structure, rows: list[PyTree], width: int) -> list[PyTree]:
    """From a row of results for each leaf to a tree for each column."""
    return list(map(structure.unflatten, zip(*rows) if rows else [()] * width))


def zeros_like(params: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """Where sums start: zeros of `dtype`, or else of the parameters' dtypes, widened."""

    def zeros(p: ArrayLike) -> Array:
        return jnp.zeros_like(p, FLOAT32 if dtype is None and _is_narrow(p) else dtype)

    return tree.map(zeros, params)


def cast(values: PyTree, dtype: DTypeLike | None) -> PyTree:
    return values if dtype is None else tree.map(lambda x: x.astype(dtype), values)


def first_count() -> Array:
    return jnp.zeros((), np.int32)


def next_count(count: Array) -> Array:
    """Add one, but stop at the largest int32 rather than turn negative."""
    return jnp.minimum(count, 2**31 - 2) + 1


def check_state(state: OptState, expected: type) -> None:
    if not isinstance(state, expected):
        raise wrong_state(state, f"a {expected.__name__}")


def wrong_state(state: OptState, expected: str) -> ValueError:
    return ValueError(
        f"The optimizer's state should be {expected}, but is {tree.structure(state)}. The order "
        "is `update(gradients, state, params)`, with the state from this optimizer's `init`."
    )


def check_transformation(value: object, user: str) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{user} takes gradient transformations, such as `adam(1e-3)`, not {value!r}."
        )
