"""A Jacobian is a derivative along every direction at once: a `vmap` over an identity matrix."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refnn import tree
from refnn.core.array import Array, flatten_arrays, from_host
from refnn.core.autodiff import or_zeros
from refnn.core.typing import Function, PyTree
from refnn.ops.elementwise import zeros
from refnn.transforms.abstract import type_of
from refnn.transforms.arguments import Argnums, check_floats, check_function, choose
from refnn.transforms.grad import vjp
from refnn.transforms.jvp import jvp
from refnn.transforms.linear import stage
from refnn.transforms.seeds import match_types
from refnn.transforms.vmap import vmap


def linearize(fun: Function, *primals: PyTree, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from the primals' tangents to its own.

    That gives what `jvp` would, without running `fun` again. With `has_aux`, `fun` returns
    `(output, aux)` and `aux` comes back third.

    >>> y, forward = linearize(lambda x: x**3, 2.0)
    >>> float(y), float(forward(1.0)), float(forward(0.5))
    (8.0, 12.0, 6.0)
    """
    arrays, structure = flatten_arrays(primals)
    check_function("linearize", fun)
    aux: list[PyTree] = []

    def differentiated(*tangents: Array) -> tuple[PyTree, PyTree]:
        trees = structure.unflatten(arrays), structure.unflatten(tangents)
        output, tangent, *aux[:] = jvp(fun, *trees, has_aux=has_aux)
        return output, tangent

    output, linear = stage(differentiated, arrays)

    def forward(*tangents: PyTree) -> PyTree:
        seeds = match_types("The tangents", tangents, structure, arrays)
        return linear.structure.unflatten(linear(*seeds))

    return output, forward, *aux


def linear_transpose(fun: Function, *primals: PyTree) -> Callable[[PyTree], tuple[PyTree, ...]]:
    """Return the transpose of a linear function: from its result's cotangent to its arguments'.

    Only the shapes and dtypes of `primals` count, so they may be `ShapeDtypeStruct`s. A function
    that isn't linear raises TypeError.

    >>> [float(g) for g in linear_transpose(lambda x, y: 2 * x - y, 0.0, 0.0)(1.0)]
    [2.0, -1.0]
    """
    check_function("linear_transpose", fun)
    leaves, structure = tree.flatten(primals)
    origin = [zeros(type_of(x)) for x in leaves]
    check_floats("linear_transpose", origin)
    linear = stage(lambda *xs: (None, fun(*structure.unflatten(xs))), origin)[1]
    linear.check("The function given to linear_transpose")

    def transposed(cotangent: PyTree) -> tuple[PyTree, ...]:
        like = list(map(zeros, linear.program.output_types))
        seeds = match_types("The cotangent", cotangent, linear.structure, like)
        return tuple(structure.unflatten(or_zeros(linear.transposed(seeds), origin)))

    return transposed


def jacfwd(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., PyTree]:
    """Return a function that computes the Jacobian of `fun` in forward mode, column by column.

    It has the structure of the output, with that of the argument at `argnums` in place of each
    leaf. A block's shape is the output's followed by the argument's, and its dtype the output's.
    With `has_aux`, `fun` returns `(output, aux)` and the new function `(jacobian, aux)`.

    >>> jacfwd(lambda x: x * x[0])(jnp.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    check_function("jacfwd", fun, holomorphic)

    @functools.wraps(fun, updated=())
    def jacobian(*args: PyTree, **kwargs: PyTree) -> PyTree:
        of_chosen, chosen = choose("jacfwd", fun, argnums, args, kwargs)
        inputs, structure = flatten_arrays(chosen)
        check_floats("jacfwd", inputs)
        _, forward, *aux = linearize(of_chosen, structure.unflatten(inputs), has_aux=has_aux)
        stacked = _along_each_element(forward, inputs, structure, axis=-1)
        found = tree.map(lambda y: structure.unflatten(_blocks(y, inputs, axis=-1)), stacked)
        return (found, *aux) if has_aux else found

    return jacobian


def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., PyTree]:
    """Like `jacfwd`, but in reverse mode, row by row: the faster if there are fewer outputs.

    A block has its argument's dtype. An integer argument raises TypeError, or with `allow_int`
    gets zeros.

    >>> jacrev(lambda x: x * x[0])(jnp.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    check_function("jacrev", fun, holomorphic)

    @functools.wraps(fun, updated=())
    def jacobian(*args: PyTree, **kwargs: PyTree) -> PyTree:
        of_chosen, chosen = choose("jacrev", fun, argnums, args, kwargs)
        if not allow_int:
            check_floats("jacrev", flatten_arrays(chosen)[0])
        output, backward, *aux = vjp(of_chosen, chosen, has_aux=has_aux)
        outputs, structure = tree.flatten(output)
        check_floats("jacrev", outputs, "results")
        (stacked,) = _along_each_element(backward, outputs, structure, axis=0)
        blocks = tree.map(lambda g: _blocks(g, outputs, axis=0), stacked)
        found = tree.transpose(tree.structure(stacked), structure, blocks)
        return (found, *aux) if has_aux else found

    return jacobian


def hessian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., PyTree]:
    """Return a function that computes the second derivatives of `fun`: `jacfwd` of `jacrev`.

    >>> hessian(lambda x: x[0] ** 2 * x[1])(jnp.array([2.0, 3.0])).tolist()
    [[6.0, 4.0], [4.0, 0.0]]
    """
    check_function("hessian", fun, holomorphic)
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)


def _along_each_element(
    linear: Function, arrays: Sequence[Array], structure: tree.Structure, axis: int
) -> PyTree:
    """Stack `linear(e)` for each tree `e` like `arrays` that has one 1 among zeros."""
    size, starts = sum(x.size for x in arrays), _starts(arrays)
    basis = [
        from_host(np.eye(size, x.size, -start).reshape(size, *x.shape), x.dtype)
        for x, start in zip(arrays, starts)
    ]
    return vmap(linear, out_axes=axis, axis_size=size)(structure.unflatten(basis))


def _blocks(stacked: Array, arrays: Sequence[Array], axis: int) -> list[Array]:
    """Cut the first or last axis of `stacked` into the shapes of `arrays`."""
    return [
        stacked[..., start : start + x.size].reshape(stacked.shape[:-1] + x.shape)
        if axis
        else stacked[start : start + x.size].reshape(x.shape + stacked.shape[1:])
        for x, start in zip(arrays, _starts(arrays))
    ]


def _starts(arrays: Sequence[Array]) -> list[int]:
    return [0, *itertools.accumulate(x.size for x in arrays)]
