"""Every transformation, inside every other, does what a plain Python loop does.

Each is written twice: with refnn's, and with `for` and `if`. The function at the centre has a
parameter and a counter, so values, state and gradients must all come through.
"""

import itertools
import random

import numpy as np
import pytest

import refnn as hk
from refnn import numpy as jnp

ROWS = np.array([[0.3, -0.8], [0.9, 0.4]])


def scan(f, x):
    last, ys = hk.scan(lambda c, row: (f(c + row), c * row), x, ROWS, reverse=True)
    return last + ys[0] - 2 * ys[1]


def plain_scan(f, x):
    middle = f(x + ROWS[1])
    return f(middle + ROWS[0]) + middle * ROWS[0] - 2 * x * ROWS[1]


def plain_vmap(f, x):
    """Each row starts from the same state."""
    calls, results = hk.get_state("calls"), []
    for row in ROWS:
        hk.set_state("calls", calls)
        results.append(f(x * row))
    return results[0] - results[1]


def while_loop(f, x):
    return hk.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]


def grad(f, x):
    return hk.grad(lambda x: jnp.sin(f(x)).sum())(x)


def is_even():
    return hk.get_state("calls") % 2 == 0


WAYS = {
    "scan": (scan, plain_scan),
    "while_loop": (while_loop, lambda f, x: f(f(x))),
    "fori_loop": (
        lambda f, x: hk.fori_loop(1, 3, lambda i, x: f(x / i), x),
        lambda f, x: f(f(x) / 2),
    ),
    "map": (
        lambda f, x: hk.map(f, x * ROWS).prod(0),
        lambda f, x: f(x * ROWS[0]) * f(x * ROWS[1]),
    ),
    "cond": (
        lambda f, x: hk.cond(is_even(), f, lambda x: -f(2 * x), x),
        lambda f, x: f(x) if is_even() else -f(2 * x),
    ),
    "vmap": (lambda f, x: jnp.subtract(*hk.vmap(f)(x * ROWS)), plain_vmap),
    "grad": (grad, grad),
    "remat": (lambda f, x: hk.remat(f)(x), lambda f, x: f(x)),
}
TRIPLES = list(itertools.product(WAYS, repeat=3))
ORDERS = [*itertools.product(WAYS, repeat=2), *random.Random(0).sample(TRIPLES, 12)]


def centre(x):
    calls = hk.get_state("calls")
    hk.set_state("calls", calls + 1)
    return jnp.tanh(x @ hk.get_parameter("w", [2, 2]) + 0.1 * calls)


def outcome(ways, wrap):
    def nested(x, depth=0):
        return centre(x) if depth == len(ways) else ways[depth](lambda x: nested(x, depth + 1), x)

    def loss(params, x):
        y, state = hk.transform_with_state(nested).apply(params, {"~": {"calls": 0}}, None, x)
        return y[0] + 3 * y[1], state

    params = {"~": {"w": jnp.array([[0.5, -0.4], [0.7, 0.9]])}}
    both = wrap(hk.value_and_grad(loss, (0, 1), has_aux=True))
    return np.concatenate(
        [np.ravel(x) for x in hk.tree.leaves(both(params, jnp.array([0.2, 0.6])))]
    )


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_nesting(order):
    real, plain = zip(*(WAYS[name] for name in order), strict=True)
    with hk.enable_x64():
        expected = outcome(plain, lambda f: f)
        for wrap in [lambda f: f, hk.jit]:
            np.testing.assert_allclose(outcome(real, wrap), expected, rtol=1e-10, atol=1e-12)
