"""Every layer of the catalog under every transformation, against its own plain run."""

from functools import cached_property

import ml_dtypes
import numpy as np
import pytest

from refnn.conformance.cases.catalog import NAMES, catalog
from refnn.conformance.cases.models import Framework
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical, assert_within

BATCH_SIZE = 3


class Trial:
    """One entry with its input, and its plain float32 results, which the cases share."""

    def __init__(self, entry, framework):
        self.entry, (self.hk, self.jax, self.jnp, _) = entry, framework
        self.model, self.key = (
            self.hk.transform_with_state(self.forward),
            self.jax.random.PRNGKey(1),
        )
        # The seed is fixed, so that no run can land on the kink of a ReLU or a maximum.
        self.rng = np.random.default_rng(0)
        self.x = self.rng.standard_normal((BATCH_SIZE, *entry.shape), np.float32)
        self.initial = self.init(self.x)
        params, self.state = self.initial["params"], self.initial["state"]
        self.params = self.nudge(params)  # Initial zeros and ones would hide mistakes.
        self.other_params, self.other_x = self.nudge((params, -self.x))
        self.direction = self.jax.tree.map(self.noise, (params, self.x))

    def forward(self, x):
        return self.entry.build()(x)

    def init(self, x, model=None):
        params, state = (model or self.model).init(self.key, x)
        return {"params": params, "state": state}

    def noise(self, x):
        return self.rng.standard_normal(x.shape, np.float32)

    def nudge(self, tree):
        return self.jax.tree.map(lambda x: x + self.noise(x) / 4, tree)

    def cast(self, tree, dtype):
        def cast(x):
            return self.jnp.asarray(x, dtype) if x.dtype.kind == "f" else x

        return self.jax.tree.map(cast, tree)

    def loss(self, params, x, state, model):
        y, state = model.apply(params, state, self.key, x)
        # Unequal weights, since the plain sum of a normalized output has no gradient.
        weights = np.cos(np.arange(y.size)).reshape(y.shape)
        return (y * self.jnp.asarray(weights, y.dtype)).sum(), (y, state)

    def run(self, params, x, state=None, model=None):
        """The output, the new state, and the gradients of the params and the input."""
        gradient = self.jax.grad(self.loss, (0, 1), has_aux=True)
        gradients, (y, state) = gradient(params, x, state or self.state, model or self.model)
        return {"output": y, "state": state, "gradients": gradients}

    @cached_property
    def plain(self):
        return self.run(self.params, self.x)

    def types(self, tree):
        return self.jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)

    def assert_agree(self, actual, expected, dtype=np.float32):
        """Half the digits of `dtype` must agree, counted from the largest element of `expected`."""
        leaves = [np.asarray(x, np.float64) for x in self.jax.tree.leaves(expected)]
        bound = half_digits(dtype) * max((np.abs(x).max() for x in leaves), default=0)
        self.jax.tree.map(lambda a, e: assert_within(a, e, bound), actual, expected)

    def assert_same_results(self, actual, expected):
        assert self.types(actual) == self.types(expected)
        for part in expected:
            self.assert_agree(actual[part], expected[part])


def half_digits(dtype):
    return float(ml_dtypes.finfo(dtype).eps) ** 0.5


@pytest.fixture(scope="module", params=NAMES)
def trial(request, hk, jax, jnp):
    framework = Framework(hk, jax, jnp, None)
    return Trial(catalog(framework)[request.param], framework)


@clause("COMPOSE-1")
def test_jit(trial, jax):
    trial.assert_same_results(jax.jit(trial.init)(trial.x), trial.initial)
    run = jax.jit(trial.run)
    run(trial.other_params, trial.other_x)  # The second call must keep nothing of the first.
    trial.assert_same_results(run(trial.params, trial.x), trial.plain)


@clause("COMPOSE-2")
@pytest.mark.parametrize("mapped", ["inputs", "params and inputs"])
def test_vmap(trial, jax, jnp, mapped):
    def stack(*trees):
        return jax.tree.map(lambda *rows: jnp.stack(rows), *trees)

    xs = stack(trial.x, trial.other_x)
    if mapped == "inputs":
        other = trial.run(trial.params, trial.other_x)
        actual = jax.vmap(trial.run, (None, 0))(trial.params, xs)
    else:
        other = trial.run(trial.other_params, trial.other_x)
        actual = jax.vmap(trial.run)(stack(trial.params, trial.other_params), xs)
    trial.assert_same_results(actual, stack(trial.plain, other))


@clause("COMPOSE-3")
def test_remat(trial, hk):
    model = hk.transform_with_state(lambda x: hk.remat(trial.forward)(x))
    trial.assert_same_results(trial.init(trial.x, model), trial.initial)
    trial.assert_same_results(trial.run(trial.params, trial.x, model=model), trial.plain)


@clause("COMPOSE-4")
def test_eval_shape(trial, jax):
    x = jax.ShapeDtypeStruct(trial.x.shape, trial.x.dtype)
    initial = jax.eval_shape(trial.init, x)
    assert trial.types(initial) == trial.types(trial.initial)
    assert trial.types(jax.eval_shape(trial.run, initial["params"], x)) == trial.types(trial.plain)


@clause("COMPOSE-5")
def test_gradients_are_slopes(trial, jax, jnp):
    def loss_at(distance):
        moved = jax.tree.map(lambda x, d: x + distance * d, point, direction)
        return float(trial.loss(*moved, state, trial.model)[0])

    with jax.enable_x64():
        point, direction, state = trial.cast(
            ((trial.params, trial.x), trial.direction, trial.state), jnp.float64
        )
        slope = (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6
        # Both run in this block, since a key gives other random numbers in it.
        exact, rounded = trial.run(*point, state), trial.run(trial.params, trial.x)
    products = jax.tree.map(np.multiply, *jax.device_get((exact["gradients"], direction)))
    terms = np.concatenate([np.ravel(x) for x in jax.tree.leaves(products)])
    assert_within(terms.sum(), slope, half_digits(np.float64) * np.abs(terms).sum())
    for part in exact:
        trial.assert_agree(rounded[part], exact[part])


@clause("COMPOSE-6")
def test_an_empty_batch(trial, jax):
    params, state = trial.model.init(trial.key, trial.x[:0])
    assert trial.types(params) == trial.types(trial.params)
    result = trial.run(trial.params, trial.x[:0], state)
    assert_identical(result["output"], np.asarray(trial.plain["output"])[:0])
    zeros = jax.tree.map(np.zeros_like, (trial.params, trial.x[:0]))
    assert trial.types(result["gradients"]) == trial.types(zeros)
    if not trial.entry.batch_statistics:
        jax.tree.map(assert_identical, result["gradients"], zeros)


@clause("COMPOSE-7")
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_dtypes(trial, jax, jnp, name):
    dtype = getattr(jnp, name)
    stored = jnp.float32 if trial.entry.float32_store else dtype
    with jax.enable_x64(name == "float64"):
        x = trial.cast(trial.x, dtype)
        params = trial.cast(trial.params, stored)
        state = trial.cast(trial.state, jnp.promote_types(stored, jnp.float32))
        assert trial.types(trial.model.init(trial.key, x)) == trial.types((params, state))
        result = trial.run(params, x, state)
        assert result["output"].dtype == jnp.promote_types(dtype, stored)
    assert trial.types((result["state"], result["gradients"])) == trial.types((state, (params, x)))
    if name.endswith("16"):
        trial.assert_agree(result["output"], trial.plain["output"], dtype)


@clause("COMPOSE-8")
def test_numpy_arrays_will_do(trial, jax):
    params, state = jax.tree.map(np.asarray, (trial.params, trial.state))
    y, _ = trial.model.apply(params, state, trial.key, trial.x)
    trial.assert_agree(y, trial.plain["output"])
