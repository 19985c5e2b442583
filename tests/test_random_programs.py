"""Random programs give what dual numbers say, in every float dtype and under every transformation.

A program depends on its dtype and its seed alone. REFNN_PROGRAMS=500 tries that many in each dtype.
"""

import contextlib
import functools
import operator
import os
import random
from types import SimpleNamespace
from typing import NamedTuple

import duals
import numpy as np
import pytest

import refnn
from refnn import lax, nn, ops
from refnn import numpy as jnp
from refnn.conformance.compare import assert_within

DTYPES = ["float16", "bfloat16", "float32", "float64"]
SCALARS = [2, 3, -1, -2, 0, 0.5, 1.5, -0.5, 0.1, 2.0, 1 / 3, True, False]
BATCH = 2

# A function is `f(m, *operands)`, where `m` has either refnn's functions or those of `duals`.
REFNN = SimpleNamespace(**vars(jnp) | {"rint": jnp.round, "erfinv": ops.erfinv})
vars(REFNN).update({name: getattr(nn, name) for name in ("relu", "sigmoid", "softplus")})
vars(REFNN).update(
    {name: getattr(lax, name) for name in ("erf", "rsqrt", "cond", "scan", "while_loop")}
)


def named(name, *more):
    return lambda m, *operands: getattr(m, name)(*operands, *more)


def spelled(name):
    return lambda m, *operands: getattr(operator, name)(*operands)


UNARY = """sign floor ceil rint square sqrt rsqrt exp expm1 log log1p sin cos arctan tanh sigmoid
relu softplus erf erfinv transpose sum"""
REDUCTIONS = "sum mean var std max min prod cumsum"
BINARY = {name: spelled(name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")}
BINARY |= {name: named(name) for name in ("maximum", "minimum", "arctan2", "logaddexp")}
BINARY["pow"] = spelled("pow")


def loop(m, body, x, y):
    """As many turns as it takes to count from an element of x up to 2."""
    step = lambda state: (state[0] + 1, body(m, state[1], y))
    return m.while_loop(lambda state: state[0] < 2, step, (x[0, 0], x))[1]


def scan(m, body, x, y, z):
    carry, ys = m.scan(lambda carry, row: (body(m, carry, row), body(m, row, z)), y, x)
    return carry + ys


def cond(m, if_true, if_false, x, y):
    return m.cond(x[0, 0] < 1, lambda x: if_true(m, x, y), lambda x: if_false(m, y, x), x)


# Each function, after the kinds of its operands: any array, a matrix, a vector, a Python scalar,
# or a function of two operands.
FUNCTIONS = {
    **{name: ("a", named(name)) for name in UNARY.split()},
    **{name: ("a", spelled(name)) for name in ("neg", "abs")},
    **{f"{name} {kinds}": (kinds, f) for name, f in BINARY.items() for kinds in ("aa", "as", "sa")},
    **{f"{name} down": ("m", named(name, 0)) for name in REDUCTIONS.split()},
    **{f"{name} across": ("m", named(name, -1)) for name in REDUCTIONS.split()},
    **{f"matmul {kinds}": (kinds, spelled("matmul")) for kinds in ("mm", "mv", "vm", "vv")},
    **{
        f"where {kinds}": (kinds, lambda m, a, b, x, y: m.where(a < b, x, y))
        for kinds in ("aaaa", "asas", "sasa")
    },
    "root": ("a", lambda m, x: x**0.5),
    "cube root": ("a", lambda m, x: x ** (1 / 3)),
    "mask": ("aas", lambda m, x, a, b: x * (a > b)),
    "clip": ("ass", named("clip")),
    "row": ("m", lambda m, x: x[1]),
    "column": ("m", lambda m, x: x[:, -1:]),
    "reversed": ("m", lambda m, x: x[::-1, ::-1]),
    "repeated": ("m", lambda m, x: x[np.array([2, 0, 2])]),
    "elements": ("m", lambda m, x: x[np.array([0, 1, 0]), np.array([2, -2, 2])]),
    "stack": ("vv", lambda m, x, y: m.stack([x, y, x])),
    "cond": ("ffma", cond),
    "cond of a scalar": ("ffms", cond),
    "scan": ("fmvv", scan),
    "scan of a scalar": ("fmvs", scan),
    "while_loop": ("fma", loop),
    "while_loop of a scalar": ("fms", loop),
}
# A program takes its first functions in turn from this list, so a few programs try them all.
IN_TURN, AT_RANDOM = 5, 2
ORDER = random.Random(0).sample(sorted(FUNCTIONS), len(FUNCTIONS))
SEEDS = int(os.environ.get("REFNN_PROGRAMS", -(-len(ORDER) // IN_TURN)))

# Read "jit grad vmap" as jit(grad(vmap(f))). A program goes through the first, and a few others.
ALWAYS = ["", "grad", "jvp"]
COMPOSITIONS = """jit, vmap, jit vmap, vmap jit, jit grad, grad jit, vmap grad, grad vmap,
jit vmap grad, jit grad vmap, vmap jit grad, vmap grad jit, grad jit vmap, grad vmap jit, jit jvp,
jvp jit, vmap jvp, jvp vmap, jit vmap jvp, jvp vmap jit"""
COMPOSITIONS = [each.strip() for each in COMPOSITIONS.split(",")]


class Step(NamedTuple):
    name: str
    operands: list  # places among the arrays or among the scalars, or names in BINARY

    def run(self, m, arrays, scalars):
        kinds, function = FUNCTIONS[self.name]
        tables = {"s": scalars, "f": BINARY}
        return function(m, *[tables.get(k, arrays)[i] for k, i in zip(kinds, self.operands)])


class Program:
    """Takes a matrix x and a vector y, and returns the result of each of its steps.

    A step is drawn again until, for each x of a batch, `duals` finds it well conditioned.
    """

    def __init__(self, dtype, seed):
        self.dtype, self.rng = np.dtype(getattr(jnp, dtype)), random.Random(f"{dtype} {seed}")
        self.xs, self.y = self.uniform(0.2, 1.9, BATCH, 3, 3), self.uniform(-0.9, 0.9, 3)
        self.tangents = self.uniform(-1, 1, 3, 3), self.uniform(-1, 1, 3)
        self.steps = []
        self.runs = [[*duals.inputs(duals.Precision(self.dtype), x, self.y)] for x in self.xs]
        in_turn = [ORDER[(seed * IN_TURN + i) % len(ORDER)] for i in range(IN_TURN)]
        for name in [*in_turn, *self.rng.sample(ORDER, AT_RANDOM)]:
            any(self.extend(name) for _ in range(20))
        self.weights = [self.uniform(-1, 1, *y.shape) for y in self.runs[0][2:]]

    def uniform(self, low, high, *shape):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        return np.asarray(rng.uniform(low, high, shape)).astype(self.dtype)

    def operand(self, kind):
        if kind in "sf":
            return self.rng.choice(range(len(SCALARS)) if kind == "s" else [*BINARY])
        shape = {"m": (3, 3), "v": (3,)}.get(kind)
        return self.rng.choice([i for i, x in enumerate(self.runs[0]) if shape in (x.shape, None)])

    def extend(self, name):
        step = Step(name, [*map(self.operand, FUNCTIONS[name][0])])
        lost = [np.copy(run[0].precision.lost) for run in self.runs]
        with contextlib.suppress(duals.Unfit):
            results = [fit(step.run(duals, run, SCALARS)) for run in self.runs]
            for run, y in zip(self.runs, results):
                run.append(y)
            self.steps.append(step)
            return True
        for run, before in zip(self.runs, lost):
            run[0].precision.lost = before
        return False

    def __call__(self, x, y, scalars):
        arrays = [x, y]
        for step in self.steps:
            arrays.append(step.run(REFNN, arrays, scalars))
        return arrays[2:]

    def loss(self, m, results):
        weights = [jnp.asarray(w, w.dtype) for w in self.weights] if m is jnp else self.weights
        return sum(m.sum(y * w) for y, w in zip(results, weights, strict=True))

    def __str__(self):
        return "; ".join(f"{i}: {name} {at}" for i, (name, at) in enumerate(self.steps, 2))


drawn = functools.cache(Program)


def fit(y):
    """Refuse a result that is huge, not finite, or so uncertain that it would test little."""
    limit = 1e-3 if y.precision.dtype.itemsize > 2 else 0.2
    tame = (abs(y.value) < 100).all() and (y.most < 100).all()
    sure = (y.error < limit * (1 + abs(y.value))).all()
    if not (tame and sure and (y.slope_error < limit * (1 + y.size)).all()):
        raise duals.Unfit
    return y


def transformed(program, names):
    """Return a function of x, y and the scalars, which gives a list of arrays."""
    if not names:
        return program
    inner = transformed(program, names[1:])

    def grad(x, y, scalars):
        loss = lambda x, y: program.loss(jnp, inner(x, y, scalars))
        return refnn.grad(loss, (0, 1))(x, y)

    def jvp(x, y, scalars):
        dx, dy = (jnp.asarray(t, t.dtype) for t in program.tangents)
        tangents = jnp.broadcast_to(dx, x.shape), dy
        return refnn.jvp(lambda x, y: inner(x, y, scalars), (x, y), tangents)[1]

    def jit(x, y, scalars):
        if program.rng.random() < 0.5:  # the scalars are arguments, and so are traced
            return refnn.jit(inner)(x, y, scalars)
        return refnn.jit(lambda x, y: inner(x, y, scalars))(x, y)

    def vmap(x, y, scalars):
        return refnn.vmap(lambda x, y: inner(x, y, scalars), (0, None))(x, y)

    return {"grad": grad, "jvp": jvp, "jit": jit, "vmap": vmap}[names[0]]


def truths(program, names, results):
    """Return each array's true value and bound, as a pair along a first axis, for one example."""
    if "grad" in names:
        loss = program.loss(duals, results)
        both = np.stack([loss.slope, loss.slope_error + loss.precision.lost])
        return [both[:, :9].reshape(2, 3, 3), both[:, 9:]]
    if "jvp" in names:
        t = np.concatenate([t.ravel() for t in program.tangents]).astype(np.float64)
        along = lambda t, slopes: np.tensordot(t, slopes, 1)
        return [np.stack([along(t, y.slope), along(abs(t), y.slope_error)]) for y in results]
    return [np.stack([y.value, y.error]) for y in results]


def check(program, composition):
    names = composition.split()
    wanted = [truths(program, names, run[2:]) for run in program.runs]
    if "vmap" in names:
        x, wanted = program.xs, [np.stack(pairs, axis=1) for pairs in zip(*wanted)]
        if "grad" in names[: names.index("vmap")]:  # the batch shares y
            wanted[1] = wanted[1].sum(1)
    else:
        x, wanted = program.xs[0], wanted[0]
    args = [jnp.asarray(array, array.dtype) for array in (x, program.y)]
    found = transformed(program, names)(*args, SCALARS)
    for i, (actual, (expected, bound)) in enumerate(zip(found, wanted, strict=True)):
        what = f"Result {i} under {composition!r} of {program}"
        assert actual.dtype == program.dtype, what
        # In float64 the duals err as much as refnn does.
        assert_within(actual, expected, bound * (2 if program.dtype == np.float64 else 1), what)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_random_program(dtype, seed):
    program = drawn(dtype, seed)
    compositions = [*ALWAYS, *program.rng.sample(COMPOSITIONS, 3)]
    with refnn.enable_x64(program.rng.random() < 0.25):
        for composition in compositions:
            check(program, composition)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_programs_hold_every_function(dtype):
    used = {step.name for seed in range(SEEDS) for step in drawn(dtype, seed).steps}
    assert used == set(FUNCTIONS)
