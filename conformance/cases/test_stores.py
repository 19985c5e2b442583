"""Cases for spec/stores.md."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


@clause("STORE-1")
def test_a_parameter_is_made_once(hk, jnp):
    with hk.new_context():
        w = hk.get_parameter("w", [2], init=jnp.ones)
        assert_identical(w, np.ones(2, np.float32))
        assert hk.get_parameter("w", (2,), jnp.int32, jnp.zeros) is w
        assert hk.get_parameter("w", [2]) is w
        assert_identical(hk.get_parameter("i", [], jnp.int8, jnp.ones), np.int8(1))


@clause("STORE-2")
def test_where_entries_are_filed(hk, jnp):
    with hk.new_context() as context:
        with hk.name_scope("z"):
            hk.get_parameter("w", [], init=jnp.ones)
            hk.get_parameter("b", [], init=jnp.ones)
            hk.set_state("w", 5)
        with hk.name_scope("a"):
            hk.get_parameter("x/y", [], init=jnp.ones)
        hk.get_parameter("top", [], init=jnp.ones)
    layout = [(path, list(bundle)) for path, bundle in context.collect_params().items()]
    assert layout == [("z", ["w", "b"]), ("a", ["x/y"]), ("~", ["top"])]
    assert context.collect_params()["z"]["w"] == 1
    assert context.collect_state() == {"z": {"w": 5}}


@clause("STORE-3")
def test_a_parameters_shape_is_checked(hk, jnp):
    with hk.new_context():
        with pytest.raises(ValueError):
            hk.get_parameter("new", [2], init=lambda shape, dtype: jnp.ones(3))
        hk.get_parameter("stored", [1], init=jnp.ones)
        with pytest.raises(ValueError):
            hk.get_parameter("stored", [])
    with hk.new_context(params={"~": {"given": jnp.ones((2, 3))}}), pytest.raises(ValueError):
        hk.get_parameter("given", [3, 2])


@clause("STORE-4")
@pytest.mark.parametrize("init", [None, lambda shape, dtype: None], ids=["no init", "gives None"])
def test_a_new_parameter_needs_a_value(hk, init):
    with hk.new_context(), pytest.raises(ValueError):
        hk.get_parameter("w", [], init=init)


@clause("STORE-5")
def test_missing_and_surplus_parameters(hk, jnp):
    model = hk.transform(lambda name: hk.get_parameter(name, [], init=jnp.zeros))
    params = {"~": {"w": jnp.ones([]), "none": None}, "unused": {"w": "text"}, "loose": 3}
    assert model.apply(params, None, "w") == 1
    for name in ["missing", "none"]:
        with pytest.raises(ValueError):
            model.apply(params, None, name)


@clause("STORE-6")
def test_a_missing_parameter_is_not_initialized(hk):
    calls = []
    with hk.new_context(params={}), pytest.raises(ValueError):
        hk.get_parameter("w", [], init=lambda *args: calls.append(args))
    assert calls == []


@clause("STORE-7")
@pytest.mark.parametrize("params", [None, {}], ids=["initializing", "frozen"])
def test_state_is_made_on_first_use(hk, jnp, params):
    with hk.new_context(params=params):
        assert_identical(hk.get_state("a", [2], init=jnp.ones), np.ones(2, np.float32))
        assert_identical(hk.get_state("a", [2], init=jnp.zeros), np.ones(2, np.float32))
        hk.set_state("a", 3)
        hk.set_state("b", 4)
        assert (hk.get_state("a"), hk.get_state("b")) == (3, 4)


@clause("STORE-7")
@pytest.mark.parametrize("lacking", ["shape", "dtype", "init"])
def test_new_state_needs_shape_dtype_and_init(hk, jnp, lacking):
    arguments = {"shape": [], "dtype": jnp.float32, "init": jnp.ones, lacking: None}
    with hk.new_context(), pytest.raises(ValueError):
        hk.get_state("s", **arguments)


@clause("STORE-8")
def test_first_and_latest_values(hk, jnp):
    with hk.new_context(state={"~": {"given": 7}}) as context:
        hk.set_state("given", 8)
        hk.set_state("initialized", hk.get_state("initialized", [], init=jnp.zeros) + 1)
        hk.set_state("set", 5)
        hk.set_state("set", 6)
    assert context.collect_initial_state() == {"~": {"given": 7, "initialized": 0, "set": 5}}
    assert context.collect_state() == {"~": {"given": 8, "initialized": 1, "set": 6}}


@clause("STORE-9")
def test_state_is_not_checked(hk, jnp):
    values = {"array": jnp.ones(3), "none": None, "tree": {"a": (1, 2)}, "empty": ()}
    with hk.new_context(state={"~": values}):
        for name, value in values.items():
            assert hk.get_state(name, [7], jnp.int32, jnp.zeros) is value
            hk.set_state(f"new {name}", value)
            assert hk.get_state(f"new {name}") is value


@clause("STORE-10")
def test_reading_whole_stores(hk, jnp):
    with hk.new_context(), hk.custom_getter(lambda _, value, context: value * 10, state=True):
        hk.set_state("s", hk.get_state("s", [], init=jnp.ones))
        before = hk.get_params()
        with hk.name_scope("m"):
            hk.get_parameter("w", [], init=jnp.ones)
            hk.get_params()["m"].clear()
            assert (before, hk.get_params()) == ({}, {"m": {"w": 1}})
            assert hk.get_initial_state() == {"~": {"s": 1}}
            assert hk.get_current_state() == {"~": {"s": 10}}


@clause("STORE-10")
def test_the_params_that_apply_reads_are_a_copy_too(hk, jnp):
    with hk.new_context(params={"~": {"w": jnp.ones([])}}):
        hk.get_params()["~"].clear()
        assert hk.get_parameter("w", []) == 1


@clause("STORE-11")
def test_one_table_as_embedding_and_output_weights(hk, jax, jnp, rng):
    class Table(hk.Module):
        def weights(self):
            return hk.get_parameter("w", [4, 3], init=jnp.zeros)

    def score(token, target):
        table = Table()
        return (table.weights()[token] @ table.weights().T)[target]

    w = rng.integers(-9, 9, (4, 3)).astype(np.float32)
    gradient = jax.grad(hk.transform(score).apply)({"table": {"w": jnp.asarray(w)}}, None, 0, 2)
    # The score is w[0] . w[2], so each of those rows has the other as its gradient.
    assert_identical(gradient["table"]["w"], np.stack([w[2], 0 * w[1], w[0], 0 * w[3]]))
