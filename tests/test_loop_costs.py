"""What loops and batches cost, counted in calls of kernels and in elements, not in seconds."""

import weakref
from collections import Counter

import numpy as np
import pytest

import refnn
from refnn import backends, lax
from refnn import numpy as jnp

MODES = pytest.mark.parametrize("wrap", [lambda f: f, refnn.jit], ids=["eager", "jit"])


class Counting(backends.Backend):
    name = "counting"

    def __init__(self):
        self.calls, self.elements = Counter(), 0

    def kernel(self, op):
        def counted(*buffers, **params):
            result = kernel(*buffers, **params)
            self.calls[op] += 1
            self.elements += result.size
            return result

        return (kernel := backends.get("reference").kernel(op)) and counted


def counted(function, *args):
    with refnn.use_backend(backend := Counting()):
        function(*args)
    return backend


LOOPS = {
    "scan": lambda x, n: lax.scan(lambda y, _: (jnp.tanh(y), None), x, None, 20)[0],
    "nested": lambda x, n: lax.fori_loop(
        0, 4, lambda _, y: lax.fori_loop(0, 5, lambda _, y: jnp.tanh(y), y), x
    ),
    "while": lambda x, n: lax.while_loop(
        lambda s: s[0] < n, lambda s: (s[0] + 1, jnp.tanh(s[1])), (0, x)
    )[1],
}


@MODES
@pytest.mark.parametrize("kind", LOOPS)
def test_the_gradient_of_a_loop_runs_each_step_once(kind, wrap):
    assert counted(wrap(refnn.grad(LOOPS[kind])), 0.5, 20).calls["tanh"] == 20


def test_the_gradient_of_a_scan_keeps_only_what_it_needs():
    def loss(w, xs):
        return lax.scan(lambda h, x: (h + x @ (2 * w).T, None), jnp.zeros(4), xs)[0].sum()

    program = refnn.make_program(refnn.grad(loss))(jnp.eye(4), jnp.ones((9, 4)))
    forward = next(e for e in program.equations if e.op.name == "scan")
    assert [program.shapes[i] for i in forward.outputs] in ([(4,)], [(4,), (9, 1, 4)])


def test_a_carry_that_is_only_handed_on_is_not_kept_for_each_step():
    def loss(w):
        return lax.fori_loop(0, 9, lambda _, s: (s[0], s[1] @ s[0]), (w, jnp.ones(4)))[1].sum()

    program = refnn.make_program(refnn.grad(loss))(jnp.eye(4))
    assert (9, 4, 4) not in program.shapes
    assert refnn.grad(loss)(jnp.eye(4)).tolist() == [[9] * 4] * 4


@pytest.mark.parametrize("batched", [False, True])
def test_the_traced_gradient_of_a_while_loop_is_linear(batched):
    def calls(n):
        gradient = refnn.grad(LOOPS["while"])
        args = (np.float32([0.5, 1]), np.int32([n, 3])) if batched else (0.5, n)
        return counted(
            refnn.jit(refnn.vmap(gradient) if batched else gradient), *args
        ).calls.total()

    assert calls(200) <= 10 * calls(20)


@pytest.mark.parametrize("index", [int, jnp.asarray])
def test_the_gradient_of_reading_row_by_row_is_linear(index):
    def elements(n):
        gradient = refnn.grad(lambda x: sum(x[index(i)].sum() for i in range(n)))
        return counted(gradient, np.ones((n, 8), "float32")).elements

    assert elements(200) <= 11 * elements(20)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.cond(x > 0.5, jnp.sin, jnp.cos, x),
        lambda x: lax.switch((3 * x).astype(int), [jnp.sin, jnp.cos, jnp.exp], x),
        lambda x: lax.while_loop(lambda y: y < 2, lambda y: y + 1, x),
    ],
    ids=["cond", "switch", "while"],
)
@pytest.mark.parametrize("derivative", [lambda f: f, refnn.grad], ids=["value", "gradient"])
def test_vmap_of_control_flow_works_on_whole_arrays(f, derivative):
    few, many = (
        counted(refnn.vmap(derivative(f)), np.linspace(0, 1, rows, dtype="float32")).calls
        for rows in (8, 512)
    )
    assert few == many


def test_forward_mode_keeps_no_value_that_the_function_has_dropped():
    def f(x):
        dropped = weakref.ref(y := x * x)
        y = y * x
        assert dropped() is None
        return y

    assert refnn.jvp(f, (2.0,), (1.0,))[1] == 12


def test_a_shared_matrix_gets_no_gradient_for_each_row():
    loss = lambda w, xs: refnn.vmap(lambda x: w @ x)(xs).sum()
    assert (7, 5, 3) not in refnn.make_program(refnn.grad(loss))(
        jnp.ones((5, 3)), jnp.ones((7, 3))
    ).shapes
