"""Cases for spec/autocast.md."""

import copy
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refnn.conformance.cases.readings import holds
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical

OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.fixture
def autocast(variables):
    return lambda value: variables.create_autocast_variable(variables.Variable(value, name="x"))


@pytest.fixture
def half(variables):
    return lambda: variables.enable_auto_cast_variables(np.float16)


@clause("CAST-1")
def test_a_view_is_its_variable(variables):
    v = variables.Variable([1.0], name="x", trainable=False, constraint=abs)
    x = variables.create_autocast_variable(v)
    assert isinstance(x, variables.Variable)
    assert isinstance(x, variables.AutoCastVariable)
    assert not isinstance(v, variables.AutoCastVariable)
    for name in ("name", "shape", "device", "trainable", "constraint", "aggregation"):
        assert getattr(x, name) == getattr(v, name)
    assert (x.get_shape(), x.initializer, x.synchronization) == ((1,), None, v.synchronization)
    v.assign([2.0])
    x.assign_add([1.0])
    holds(v, [3])
    holds(x, [3])


@clause("CAST-1")
def test_only_a_variable_of_floats(variables, jnp):
    for wrong in (jnp.asarray(1.0), 1.0, variables.Variable(1), variables.Variable(True)):
        with pytest.raises(ValueError):
            variables.create_autocast_variable(wrong)


@clause("CAST-1")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_copy_made_in_a_scope_is_not_rounded(autocast, half, duplicate):
    x = autocast(1.0001)
    with half():
        other = duplicate(x)
        holds(other.value(), 1, np.float16)
    x.assign(5.0)
    holds(other, 1.0001)


@clause("CAST-2")
def test_every_read_is_cast(variables, jnp, half):
    v = variables.Variable([1.0001, 2.0])
    x = variables.create_autocast_variable(v)

    def reads():
        whole = x.value(), x.read_value(), jnp.asarray(x)
        return *whole, x[:], x.sparse_read([0, 1]), x.gather_nd([[0], [1]]), abs(x)

    with half():
        for read in reads():
            holds(read, [1, 2], np.float16)
        holds(-x, [-1, -2], np.float16)
        holds(v.value(), [1.0001, 2])
    for read in reads():
        holds(read, [1.0001, 2])


@clause("CAST-2")
def test_initialized_value_is_a_read(autocast, half):
    with half():
        holds(autocast(1.0001).initialized_value(), 1, np.float16)


@clause("CAST-2")
@pytest.mark.parametrize("name", OPERATORS + COMPARISONS)
def test_operators_see_the_cast(autocast, half, name):
    op, x, data = getattr(operator, name), autocast([2.0001, 4.0]), np.float16([2, 4])
    with half():
        assert_identical(op(x, 2.0).numpy(), op(data, np.float16(2)))
        assert_identical(op(2.0, x).numpy(), op(np.float16(2), data))
        assert_identical(op(x, x).numpy(), op(data, data))


@clause("CAST-3", "CAST-4")
@pytest.mark.parametrize(
    ("asked", "read"),
    [(None, np.float32), (np.int32, np.float32), ("float32", np.float32), ("float64", np.float64)],
)
def test_scopes_nest(variables, autocast, half, asked, read):
    x = autocast(1.5)
    with half():
        with variables.enable_auto_cast_variables(asked):
            holds(x.value(), 1.5, read)
            assert (x.dtype, x.true_dtype) == (read, np.float32)
        assert (x.value().dtype, x.dtype, x.true_dtype) == (np.float16, np.float16, np.float32)
    assert x.dtype == x.true_dtype == np.float32


@clause("CAST-3")
def test_bfloat16(variables, autocast):
    with variables.enable_auto_cast_variables("bfloat16"):
        read = autocast(257.0).value()
    assert (read.dtype.name, float(read)) == ("bfloat16", 256)


@clause("CAST-3")
def test_the_scope_is_local_and_ends(autocast, half):
    x = autocast(1.0)
    with half(), ThreadPoolExecutor(1) as pool:
        holds(pool.submit(x.value).result(), 1)
    with pytest.raises(KeyError), half():
        raise KeyError
    holds(x.value(), 1)


@clause("CAST-5")
def test_dtype_may_keep_the_stored_one(variables, autocast):
    x = autocast(1.0001)
    with variables.enable_auto_cast_variables("float16", report_cast_dtype=False):
        assert x.dtype == x.true_dtype == np.float32
        holds(x.value(), 1, np.float16)


@clause("CAST-6")
def test_numpy_sees_the_stored_value(autocast, half):
    x = autocast([1.0001])
    with half():
        assert_identical(x.numpy(), np.float32([1.0001]))
        assert_identical(np.asarray(x), np.float32([1.0001]))


@clause("CAST-7")
def test_a_read_rounds(autocast, half, jnp):
    x = autocast([70000, 65519, 1e-8, 1.0001])
    with half():
        holds(x.value(), [np.inf, 65504, 0, 1], np.float16)
        holds(jnp.astype(x, np.float32), [np.inf, 65504, 0, 1])


@clause("CAST-8")
def test_a_read_promotes(autocast, half, jnp):
    x = autocast(1.0001)
    with half():
        holds(x + 1.0, 2, np.float16)
        for one in (jnp.asarray(1.0, np.float32), np.ones((), np.float32)):
            holds(x + one, 2)
            holds(one + x, 2)
        holds(jnp.asarray(x, np.float32), 1)


@clause("CAST-9")
def test_small_updates_are_kept(autocast, half, jnp):
    x = autocast(1.0)
    with half():
        x.assign_add(2.0**-11)
        holds(x.value(), 1, np.float16)
        holds(x.assign_add(jnp.asarray(2.0**-12, np.float32)), 1 + 2**-11 + 2**-12)
        holds(x.assign_sub(2.0**-11), 1 + 2**-12)
        holds(x.assign(1.0001), 1.0001)


@clause("CAST-9")
@pytest.mark.parametrize("scope", [None, "float16"])
def test_float16_is_not_written(variables, autocast, jnp, scope):
    x, rounded = autocast([1.0001]), jnp.asarray([2.0], np.float16)
    with variables.enable_auto_cast_variables(scope):
        for write in (x.assign, x.assign_add, x.assign_sub):
            with pytest.raises(ValueError):
                write(rounded)
        with pytest.raises(ValueError):
            x.scatter_add(variables.IndexedSlices(rounded, jnp.asarray([0])))
        with pytest.raises(ValueError):
            x.scatter_nd_update([[0]], rounded)
    holds(x, [1.0001])


@clause("CAST-9")
def test_a_view_is_not_assigned_to_itself_in_a_scope(autocast, half):
    x = autocast(1.0001)
    x.assign(x)
    with half(), pytest.raises(ValueError):
        x.assign(x)
    holds(x, 1.0001)


@clause("CAST-10")
def test_an_assignment_returns_a_new_live_view(variables, autocast, half):
    x = autocast(0.0)
    result = variables.assign(x, 1.0).assign_add(3.0).assign_sub(2.0)
    assert result is not x
    assert isinstance(result, variables.AutoCastVariable)
    assert x.assign_add(5.0, read_value=False) is None
    with half():
        holds(result.value(), 7, np.float16)


@clause("CAST-9", "CAST-10")
def test_a_scatter_works_on_the_stored_value(variables, autocast, half, jnp):
    x = autocast([1.0, 1.0001])
    with half():
        x.scatter_add(variables.IndexedSlices(jnp.asarray(2.0**-11), jnp.asarray(0)))
        holds(x.scatter_nd_add([[0]], [2.0**-12]), [1 + 2**-11 + 2**-12, 1.0001])


@clause("CAST-10")
def test_a_scatter_returns_the_view(variables, autocast, jnp):
    x = autocast([1.0])
    assert x.scatter_mul(variables.IndexedSlices(jnp.asarray(2.0), jnp.asarray(0))) is x
    assert x.scatter_nd_sub([[0]], [1.0]) is x


@clause("CAST-11")
def test_a_gradient_underflows_unless_scaled(variables, autocast, half, jnp):
    x = autocast(1.0)
    with half(), variables.GradientTape(persistent=True) as tape:
        loss = jnp.astype(x * 1e-4 * 1e-4, np.float32)
        scaled = loss * 32768
    holds(tape.gradient(loss, x), 0)
    holds(tape.gradient(scaled, x), np.float16(32768) * np.float16(1e-4) * np.float16(1e-4))


@clause("CAST-11")
@pytest.mark.parametrize("jitted", [False, True])
def test_each_read_has_its_own_cast(variables, autocast, half, jax, jnp, jitted):
    x = autocast(1.0)

    def gradient():
        with half(), variables.GradientTape() as tape:
            y = jnp.astype(x * 40000.0, np.float32) + jnp.astype(x * 40000.0, np.float32)
        return tape.gradient(y, x)

    holds(jax.jit(gradient)() if jitted else gradient(), 80000)


@clause("CAST-12")
def test_a_scope_inside_jit(autocast, half, jax):
    x = autocast(1.0)

    @jax.jit
    def step():
        with half():
            written = x.assign_add(2.0**-10).assign_sub(2.0**-11)
            return written.value(), written.op is not None

    read, has_op = step()
    holds(read, 1, np.float16)
    assert has_op
    holds(step()[0], 1 + 2**-10, np.float16)


@clause("CAST-13")
def test_a_scope_around_jit(autocast, half, jax):
    x = autocast(1.0001)
    read = jax.jit(lambda: x.value())
    for _ in range(2):
        holds(read(), 1.0001)
        with half():
            holds(read(), 1, np.float16)


@clause("CAST-14")
def test_repr(autocast, half):
    x, start = autocast(2049.0), "<AutoCastVariable 'x:0' shape=() dtype="
    assert repr(x) == start + "float32 true_dtype=float32, numpy=2049.0>"
    x.assign(1.0001)
    with half():
        assert repr(x) == start + "float16 true_dtype=float32, numpy=1.0>"


@clause("CAST-15")
def test_around_a_mirrored_variable(autocast, half, distribute):
    strategy = distribute.MirroredStrategy(["/cpu:1", "/cpu:2"])
    with strategy.scope():
        x = autocast(1.0001)
    assert isinstance(x, distribute.DistributedVariable)
    assert not isinstance(autocast(1.0), distribute.DistributedVariable)

    def read():
        with half():
            return x.value()

    first, second = strategy.local_results(strategy.run(read))
    holds(first, 1, np.float16)
    holds(second, 1, np.float16)


@clause("CAST-15")
def test_repr_around_a_mirrored_variable(autocast, distribute):
    with distribute.MirroredStrategy(["/cpu:1", "/cpu:2"]).scope():
        assert repr(autocast(1.0)).startswith(
            "<AutoCastDistributedVariable dtype=float32 true_dtype=float32 "
            "inner_variable=MirroredVariable"
        )


@clause("CAST-1", "CAST-9")
def test_the_words_that_callers_match_on(variables, jnp):
    wrap = variables.create_autocast_variable
    with pytest.raises(ValueError, match="variable must be of type"):
        wrap(jnp.ones(()))
    with pytest.raises(ValueError, match="variable must be a floating point"):
        wrap(variables.Variable(1))
    x, half = wrap(variables.Variable(1.0)), jnp.ones((), jnp.float16)
    words = "conversion requested dtype float32 for Tensor with dtype float16"
    for write in (x.assign, x.assign_add, x.assign_sub):
        with pytest.raises(ValueError, match=words):
            write(half)


@clause("CAST-1")
def test_freezing_or_constraining_a_view_reaches_the_variable(variables, optax):
    x = variables.create_autocast_variable(variables.Variable(2.0))
    x.constraint = lambda value: value.clip(0, 1)
    optax.SGD(0.125).minimize(lambda: x * x, [x])
    x.trainable = False
    with variables.GradientTape() as tape:
        y = x * x
    assert (float(x), x.trainable, tape.gradient(y, x)) == (1, False, None)
