"""A mistake in a loop, a branch or a lift is reported with its cause and its repair."""

import re

import pytest

import refnn as hk
from refnn import numpy as jnp

X = jnp.ones((3, 2))

MISTAKES = {
    "must return (carry, output)": lambda: hk.scan(lambda c, x: c, 0.0, X),
    "length is 4 and the inputs are [float32[3,2]]": lambda: hk.scan(lambda *p: p, 0.0, X, 4),
    "while_loop takes float32[3,2] but returns float32[2]": lambda: hk.lax.while_loop(
        lambda x: x.sum() < 0, lambda x: x[0], X
    ),
    "fori_loop takes float32[3,2] but returns int32[3,2]": lambda: hk.fori_loop(
        0, 2, lambda _, x: x.astype(int), X
    ),
    "one boolean, not bool[3,2]": lambda: hk.lax.while_loop(lambda x: x < 0, jnp.negative, X),
    "can't initialize a model": lambda: hk.while_loop(jnp.any, jnp.logical_not, True),
    "gives float32[3,2] and another float32[2,3]": lambda: hk.cond(True, abs, jnp.transpose, X),
    "for 'linear/w', where () means": lambda: hk.cond(True, hk.Linear(2), abs, X),
    "with `.any()` or `.all()`": lambda: hk.cond(X > 0, abs, abs, X),
    "got both": lambda: hk.cond(True, abs, abs, X, operand=X),
    "at least one branch": lambda: hk.switch(0, [], X),
    "can't be negative": lambda: hk.map(abs, X, batch_size=-1),
    "got [3, 2] for the shapes": lambda: hk.vmap(jnp.add, (0, 1))(X, X),
    "got [-1]": lambda: hk.vmap(lambda: 0, axis_size=-1)(),
    "rows of float32[2] along out_axes=2": lambda: hk.vmap(abs, out_axes=2)(X),
    "split_rng=not running_init()": lambda: hk.vmap(hk.Linear(1), split_rng=True)(X),
    "layer_stack takes float32[3,2] but returns float32[3,5]": lambda: hk.layer_stack(2)(
        lambda x: hk.Linear(5)(x)
    )(X),
    "must return (x, output)": lambda: hk.layer_stack(2, True)(lambda x: x)(X),
    "use `lift`": lambda: hk.lift_with_state(dict)[0](),
    "It must return a pair": lambda: hk.multi_transform(lambda: hk.Linear(1)),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_the_error_says(words):
    with pytest.raises(Exception, match=re.escape(words)), hk.new_context(rng=0):
        MISTAKES[words]()
