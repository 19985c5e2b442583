"""Cases for spec/variables.md."""

import contextlib
import contextvars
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


@clause("VAR-1")
def test_defaults(variables):
    v = variables.Variable([[1.0, 2.0]])
    holds(v, [[1, 2]])
    assert (v.name, v.trainable, v.constraint, v.initializer) == ("Variable:0", True, None, None)
    assert v.dtype == np.float32
    assert v.shape == v.get_shape() == (1, 2)
    assert isinstance(v.device, str)
    holds(variables.Variable(3), 3, np.int32)


@clause("VAR-1")
def test_arguments(variables):
    v = variables.Variable(lambda: 3, dtype=np.float16, name="x", trainable=False, constraint=abs)
    assert (v.name, v.trainable, v.constraint) == ("x:0", False, abs)
    holds(v.assign(-1), -1, np.float16)


@clause("VAR-1")
def test_the_value_is_copied(variables):
    first = variables.Variable([1.0, 1.0])
    second = variables.Variable(first)
    first.assign_add([1, 1])
    holds(first, [2, 2])
    holds(second, [1, 1])


@clause("VAR-1")
def test_set_shape_only_checks(variables):
    v = variables.Variable([[1.0, 2.0]])
    v.set_shape([None, 2])
    for shape in ([2], [1, 3]):
        with pytest.raises(ValueError):
            v.set_shape(shape)
    assert v.shape == (1, 2)


@clause("VAR-2")
def test_initial_value_is_kept(variables):
    v = variables.Variable(1.0)
    v.assign(2.0)
    holds(v.initial_value, 1)


@clause("VAR-2")
def test_initialized_value_is_the_present_one(variables):
    v = variables.Variable(1.0)
    v.assign(2.0)
    holds(v.initialized_value(), 2)


@clause("VAR-3")
def test_reads(variables, jnp):
    v = variables.Variable([[1.0, 2.0], [3.0, 4.0]])
    for read in (v.value(), v.read_value(), jnp.asarray(v)):
        holds(read, [[1, 2], [3, 4]])
    holds(v[:, 1], [2, 4])
    holds(v.sparse_read([1, 1]), [[3, 4], [3, 4]])
    holds(v.gather_nd([[1, 0], [0, 1]]), [3, 2])
    holds(v @ v, [[7, 10], [15, 22]])
    holds(abs(-v)[0], [1, 2])
    assert (float(variables.Variable(2.5)), int(variables.Variable(2))) == (2.5, 2)


@clause("VAR-3")
@pytest.mark.parametrize("name", OPERATORS + COMPARISONS)
def test_operators(variables, name):
    op, data = getattr(operator, name), np.float32([1, 2, 4])
    v = variables.Variable(data)
    assert_identical(op(v, 2.0).numpy(), op(data, np.float32(2)))
    assert_identical(op(2.0, v).numpy(), op(np.float32(2), data))


@clause("VAR-3")
def test_a_read_is_a_snapshot(variables):
    v = variables.Variable([1.0, 2.0])
    read, data = v.value(), v.numpy()
    v.scatter_nd_add([[0]], [5.0])
    v.assign_add([1, 1])
    assert read.numpy().tolist() == data.tolist() == [1, 2]


@clause("VAR-3")
def test_augmented_assignment_raises(variables):
    v = variables.Variable(1.0)
    with pytest.raises(RuntimeError):
        v += 1


@clause("VAR-4")
def test_assignments_chain_and_stay_live(variables):
    v = variables.Variable(0.0)
    result = v.assign(1.0).assign_add(6.0).assign_sub(2.0)
    assert result is not v
    holds(v, 5)
    for write in (v.assign, v.assign_add, v.assign_add, v.assign_sub):
        assert write(4.0, read_value=False) is None
    holds(result, 8)


@clause("VAR-4")
def test_a_traced_write_may_return_none_too(variables, jax):
    v = variables.Variable(0.0)
    assert jax.jit(lambda: v.assign(1.0, read_value=False) is None)()


@clause("VAR-4")
def test_assignments_as_functions(variables):
    v = variables.Variable(0.0)
    holds(variables.assign(v, 1.0), 1)
    holds(variables.assign_add(v, 6.0), 7)
    holds(variables.assign_sub(v, 2.0), 5)


@clause("VAR-5")
@pytest.mark.parametrize("value", [[1, 2], (1.0, 2), np.float64([1, 2]), np.int64([1, 2])])
def test_host_data_converts(variables, value):
    holds(variables.Variable([0.0, 0.0]).assign(value), [1, 2])


@clause("VAR-5")
@pytest.mark.parametrize("method", ["assign", "assign_add", "assign_sub"])
def test_a_wrong_dtype_changes_nothing(variables, jnp, method):
    v, n = variables.Variable(1.0), variables.Variable(1)
    for dtype in (np.float16, np.float64, np.int32):
        with pytest.raises(ValueError):
            getattr(v, method)(jnp.asarray(2, dtype))
    with pytest.raises(TypeError):
        getattr(n, method)(2.5)
    holds(v, 1)
    holds(n, 1, np.int32)


@clause("VAR-5")
@pytest.mark.parametrize("method", ["assign", "assign_add", "assign_sub"])
def test_a_wrong_shape_changes_nothing(variables, method):
    v = variables.Variable([1.0, 2.0])
    for value in (3.0, [3.0], [[3.0, 4.0]]):
        with pytest.raises(ValueError):
            getattr(v, method)(value)
    holds(v, [1, 2])


@clause("VAR-5")
def test_a_scatter_of_the_wrong_shape_changes_nothing(variables):
    v = variables.Variable([1.0, 2.0])
    with pytest.raises(ValueError):
        v.scatter_add(variables.IndexedSlices([1.0], [0, 1]))
    holds(v, [1, 2])


@clause("VAR-5")
def test_rounded_host_data_changes_nothing(variables):
    v = variables.Variable([1.0, 2.0])
    for write in (v.assign, v.assign_add, v.assign_sub):
        with pytest.raises(ValueError):
            write(np.float16([3, 4]))
    holds(v, [1, 2])


@clause("VAR-6")
@pytest.mark.parametrize(
    ("name", "twice", "once"),
    [
        ("add", 18, 10),
        ("sub", -2, 6),
        ("mul", 128, 16),
        ("div", 0.5, 4),
        ("min", 2, 2),
        ("max", 8, 8),
        ("update", 8, 2),
    ],
)
def test_scatters(variables, jnp, name, twice, once):
    def scattered(values, indices):
        v = variables.Variable([1.0, 8.0])
        slices = variables.IndexedSlices(jnp.asarray(values), jnp.asarray(indices))
        return getattr(v, f"scatter_{name}")(slices)

    holds(scattered([2.0, 8.0], [1, 1]), [1, twice])
    holds(scattered(2.0, 1), [1, once])
    holds(scattered(2.0, [1]), [1, once])


@clause("VAR-6")
def test_integer_division_rounds_toward_zero(variables, jnp):
    slices = variables.IndexedSlices(jnp.asarray([2, 2, 1]), jnp.asarray([0, 1, 2]))
    v = variables.Variable([7, -7, 2**24 + 1])
    holds(v.scatter_div(slices), [3, -3, 2**24 + 1], np.int32)


@clause("VAR-6")
def test_scatters_at_coordinates(variables):
    v = variables.Variable([[1.0, 2.0], [3.0, 4.0]])
    holds(v.scatter_nd_add([[0, 1], [0, 1]], [10.0, 20.0]), [[1, 32], [3, 4]])
    holds(v.scatter_nd_sub([[1]], [[1.0, 2.0]]), [[1, 32], [2, 2]])
    holds(v.scatter_nd_update([[0, 0]], [9.0]), [[9, 32], [2, 2]])


@clause("VAR-7")
@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_raises(variables, index):
    v = variables.Variable([1.0, 2.0])
    for use in (
        lambda: v.sparse_read([index]),
        lambda: v.gather_nd([[index]]),
        lambda: v.scatter_add(variables.IndexedSlices([5.0, 5.0], [0, index])),
        lambda: v.scatter_nd_update([[0], [index]], [5.0, 5.0]),
    ):
        with pytest.raises(IndexError):
            use().numpy()
    holds(v, [1, 2])


@clause("VAR-8")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_copy_is_independent(variables, duplicate):
    v = variables.Variable(1.0, name="x", trainable=False)
    v.assign(2.0)
    other = duplicate(v)
    assert (other.name, other.trainable) == ("x:0", False)
    holds(other.assign_add(1.0), 3)
    holds(v, 2)


@clause("VAR-9")
def test_variables_hash_by_identity(variables):
    a, b = variables.Variable([1.0, 2.0]), variables.Variable([1.0, 2.0])
    names = {a: "a", b: "b"}
    a.assign([0.0, 2.0])
    assert (names[a], names[b]) == ("a", "b")


@clause("VAR-10")
def test_a_creator_changes_arguments_and_result(variables):
    def creator(next_creator, **kwargs):
        kwargs["initial_value"] += 1
        return kwargs["name"], next_creator(**kwargs)

    with variables.variable_creator_scope(creator):
        name, v = variables.Variable(1.0, name="x")
    assert name == "x"
    holds(v, 2)
    holds(variables.Variable(1.0), 1)


@clause("VAR-11")
def test_the_outermost_creator_runs_first(variables):
    def suffix(letter):
        return variables.variable_creator_scope(
            lambda make, name, **kwargs: make(name=name + letter, **kwargs)
        )

    with suffix("o"), suffix("i"):
        assert variables.Variable(1.0, name="x").name == "xoi:0"


@clause("VAR-12")
def test_jit_writes_on_every_call_in_order(variables, jax):
    v, traces = variables.Variable(1.0), []

    @jax.jit
    def step():
        traces.append(None)
        before = v.value()
        with variables.control_dependencies([v.assign_add(1.0).op]):
            v.assign(v * 3)
        return before

    holds(step(), 1)
    holds(step(), 6)
    v.assign_sub(20.0)
    holds(step(), 1)
    holds(v, 6)
    assert len(traces) == 1


@clause("VAR-12")
def test_only_a_traced_write_has_an_op(variables, jax):
    v = variables.Variable(1.0)

    def write():
        return [f(1.0).op is not None for f in (v.assign, v.assign_add, v.assign_sub)]

    assert not any(write())
    assert all(jax.jit(write)())


@clause("VAR-13")
def test_a_variable_as_an_argument(variables, jax):
    a, b = variables.Variable(1.0), variables.Variable(10.0)
    bump = jax.jit(lambda v: v.assign_add(1.0))
    for v in (a, b, a):
        bump(v)
    holds(a, 3)
    holds(b, 11)


@clause("VAR-13")
def test_a_variable_as_a_result(variables, jax):
    v = variables.Variable(1.0)
    assert jax.jit(lambda: {"v": v})()["v"] is v


@clause("VAR-13")
def test_a_jitted_call_that_raises_writes_nothing(variables, jax, jnp):
    v = variables.Variable([1.0])

    @jax.jit
    def read(index):
        found = v.assign([2.0]).sparse_read(index)
        # A branch reads its condition, so even an asynchronous backend raises within the call.
        return jax.lax.cond(found > 0, lambda: found, lambda: -found)

    with contextlib.suppress(Exception):
        read(jnp.asarray(5))
    holds(v, [1])
    holds(read(jnp.asarray(0)), 2)


@clause("VAR-14")
def test_a_variable_made_on_the_first_call(variables, jax, jnp):
    made = []

    @jax.jit
    def accumulate(x):
        if not made:
            made.append(variables.Variable(jnp.ones(x.shape) * 2))
        return made[0].assign_add(x).value()

    for expected in (3, 4, 5):
        holds(accumulate(jnp.ones([1])), [expected])


@clause("VAR-14")
def test_a_variable_made_on_every_call(variables, jax, jnp):
    fresh = jax.jit(lambda x: variables.Variable(1.0).assign_add(x).value())
    for _ in range(2):
        holds(fresh(jnp.asarray(2.0)), 3)


@clause("VAR-14")
def test_an_initial_value_is_not_traced(variables, jax, jnp):
    made = []

    @jax.jit
    def remember(x):
        if not made:
            made.append(variables.Variable(x))

    with pytest.raises(ValueError):
        remember(jnp.asarray(2.0))


@clause("VAR-15")
def test_loops_see_their_writes(variables, jax, jnp):
    v = variables.Variable(0.0)
    totals = jax.lax.scan(lambda c, x: (c, v.assign_add(x)), 0.0, jnp.asarray([1.0, 2.0, 3.0]))[1]
    holds(totals, [1, 3, 6])
    holds(v, 6)


@clause("VAR-15")
def test_the_test_of_a_loop_sees_its_writes(variables, jax, jnp):
    v = variables.Variable(6.0)

    def double(count):
        v.assign(2 * v)
        return count + 1

    holds(jax.lax.while_loop(lambda _: v < 40, double, jnp.asarray(0)), 3, np.int32)
    holds(v, 48)


@clause("VAR-15")
def test_only_the_branch_taken_writes(variables, jax, jnp):
    a, b = variables.Variable(1.0), variables.Variable(1.0)
    step = jax.jit(lambda p: jax.lax.cond(p, lambda: a.assign_add(1.0), lambda: b.assign_sub(1.0)))
    for pred, expected in ((True, 2), (False, 0), (True, 3)):
        holds(step(jnp.asarray(pred)), expected)
    holds(b, 0)


@clause("VAR-15")
def test_a_variable_as_a_carry_is_read(variables, jax, jnp):
    v = variables.Variable(1.0)
    holds(jax.lax.scan(lambda c, x: (c + x, c), v, jnp.asarray([1.0, 2.0]))[1], [1, 2])
    holds(v, 1)


@clause("VAR-15")
def test_a_variable_as_the_value_of_a_while_loop_is_read(variables, jax):
    v = variables.Variable(1.0)
    holds(jax.lax.while_loop(lambda c: c < 5, lambda c: c * 2, v), 8)
    holds(v, 1)
    holds(jax.lax.while_loop(lambda c: c < 5, lambda _: v.assign_add(1.0), v), 5)


@clause("VAR-16")
def test_grad_remat_and_eval_shape(variables, hk):
    v, calls = variables.Variable(3.0), variables.Variable(0)

    def square(x):
        calls.assign_add(1)
        return x * x

    assert hk.eval_shape(square, v).shape == ()
    holds(hk.grad(hk.remat(square))(v), 6)
    holds(calls, 1, np.int32)


@clause("VAR-16")
def test_rows_share_a_variable(variables, hk, jnp):
    v, xs = variables.Variable(1.0), jnp.asarray([1.0, 2.0])
    products, reads = hk.vmap(lambda x: (v.assign_add(1.0) * x, v))(xs)
    holds(products, [2, 4])
    holds(reads, [2, 2])
    with pytest.raises(ValueError):
        hk.vmap(lambda x: v.assign(x).value())(xs)
    holds(v, 2)


@clause("VAR-17")
def test_trees_of_targets_and_sources(variables):
    a, b = variables.Variable([1.0, 2.0]), variables.Variable(3.0)
    with variables.GradientTape() as tape:
        middle = a * b
        targets = {"square": middle * middle, "b": [b * 5]}
    found = tape.gradient(targets, {"a": a, "rest": (b, middle, b)})
    holds(found["a"], [18, 36])
    for gradient, expected in zip(found["rest"], (35, [6, 12], 35)):
        holds(gradient, expected)


@clause("VAR-17")
@pytest.mark.parametrize("with_none", [False, True])
def test_output_gradients(variables, jnp, with_none):
    v = variables.Variable([1.0, 2.0])
    with variables.GradientTape() as tape:
        targets = [v * v, v * 100]
    weights = [jnp.asarray([1.0, 10.0]), None if with_none else jnp.ones([2])]
    holds(tape.gradient(targets, v, weights), [102, 140])


@clause("VAR-17")
def test_the_gradient_of_a_sparse_read_is_an_array(variables):
    v = variables.Variable([1.0, 2.0, 3.0])
    with variables.GradientTape() as tape:
        rows = v.sparse_read([2, 0, 2])
    holds(tape.gradient(rows, v), [1, 0, 2])


@clause("VAR-17")
def test_a_variable_as_the_target(variables):
    v = variables.Variable(3.0)
    with variables.GradientTape() as tape:
        pass
    holds(tape.gradient(v, v), 1)


@clause("VAR-18", "VAR-19")
def test_trainable_variables_are_watched(variables, jnp):
    a, b, frozen, unused = (variables.Variable(2.0, trainable=i != 2) for i in range(4))
    x = jnp.asarray(5.0)
    with variables.GradientTape() as tape:
        y = b * a * frozen * x
    assert list(map(id, tape.watched_variables())) == [id(a), id(b)]
    first, *others = tape.gradient(y, [a, frozen, unused, x])
    holds(first, 20)
    assert others == [None] * 3
    assert list(map(id, tape.watched_variables())) == [id(a), id(b)]


@clause("VAR-18")
def test_watching_by_hand(variables, jnp):
    v, frozen = variables.Variable(2.0), variables.Variable(3.0, trainable=False)
    x = jnp.asarray(5.0)
    with variables.GradientTape(watch_accessed_variables=False) as tape:
        early = x * x
        tape.watch({"frozen": frozen, "x": x})
        y = v * frozen * x + early
        with pytest.raises(ValueError):
            tape.watch(np.float32(1))
    found = tape.gradient(y, [v, frozen, x])
    assert found[0] is None
    holds(found[1], 10)
    holds(found[2], 6)


@clause("VAR-19")
def test_unconnected_sources(variables, jax):
    v, stopped, count = (variables.Variable(value) for value in (1.0, [1.0, 2.0], 3))
    with variables.GradientTape(persistent=True) as tape:
        y = v * jax.lax.stop_gradient(stopped)
    assert tape.gradient(y, [stopped, count]) == [None, None]
    holds(tape.gradient(y, stopped, unconnected_gradients="zero"), [0, 0])
    with pytest.raises(ValueError):
        tape.gradient(y, v, unconnected_gradients="ones")


@clause("VAR-20")
def test_only_a_persistent_tape_answers_twice(variables):
    v = variables.Variable(3.0)
    with variables.GradientTape() as once, variables.GradientTape(persistent=True) as often:
        y = v * v
    for tape in (once, often, often):
        holds(tape.gradient(y, v), 6)
    with pytest.raises(RuntimeError):
        once.gradient(y, v)


@clause("VAR-20")
def test_entering_again(variables):
    v, tape = variables.Variable(3.0), variables.GradientTape()
    with tape:
        y = v * v
        with pytest.raises(ValueError), tape:
            pass
    unrecorded = v * 100
    with tape:
        z = y * v + unrecorded
    holds(tape.gradient(z, v), 27)


@clause("VAR-21")
def test_nested_tapes(variables):
    v = variables.Variable(2.0)
    with variables.GradientTape() as outer:
        with variables.GradientTape() as inner:
            y = v * v * v * v
        slope = inner.gradient(y, v)
    holds(slope, 32)
    holds(outer.gradient(slope, v), 48)


@clause("VAR-21")
def test_a_persistent_tape_records_its_own_gradient(variables):
    v = variables.Variable(2.0)
    with variables.GradientTape(persistent=True) as tape:
        y = v * v * v * v
        for expected in (32, 48, 48, 24):
            y = tape.gradient(y, v)
            holds(y, expected)


@clause("VAR-22")
def test_stop_recording_pauses_one_tape(variables):
    v = variables.Variable(3.0)
    with variables.GradientTape() as outer, variables.GradientTape() as inner:
        with inner.stop_recording():
            square = v * v
        y = square * v
    holds(inner.gradient(y, v), 9)
    holds(outer.gradient(y, v), 27)


@clause("VAR-22")
def test_stop_recording_pauses_for_what_is_watched_already(variables, jnp):
    x = jnp.asarray(3.0)
    with variables.GradientTape() as tape:
        tape.watch(x)
        with tape.stop_recording():
            square = x * x
        y = square * x
    holds(tape.gradient(y, x), 9)


@clause("VAR-22")
def test_reset(variables, jnp):
    v, x = variables.Variable(3.0), jnp.asarray(1.0)
    with variables.GradientTape() as tape:
        tape.watch(x)
        square = v * v
        tape.reset()
        y = square * v * x
    found = tape.gradient(y, [v, x])
    holds(found[0], 9)
    assert found[1] is None


@clause("VAR-23")
@pytest.mark.parametrize("jitted", [False, True])
def test_gradients_go_to_the_variable(variables, jax, jitted):
    v, w = variables.Variable(3.0), variables.Variable(5.0)

    def f():
        before = v * v
        v.assign(w * 2)
        return before + v * v

    with variables.GradientTape() as tape:
        y = jax.jit(f)() if jitted else f()
    found = tape.gradient(y, [v, w], unconnected_gradients="zero")
    holds(found[0], 6 + 20)
    holds(found[1], 0)


@clause("VAR-24")
def test_a_tape_inside_jit(variables, jax):
    v = variables.Variable(8.0)

    @jax.jit
    def descend():
        with variables.GradientTape() as tape:
            loss = v * v
        v.assign_sub(tape.gradient(loss, v) / 4)

    for expected in (4, 2, 1):
        descend()
        holds(v, expected)


@clause("VAR-24")
def test_a_tape_around_jit(variables, jax, jnp):
    v = variables.Variable(2.0)
    f = jax.jit(lambda x: x * v * v)
    f(jnp.asarray(1.0))
    for value in (3.0, 4.0):
        x = jnp.asarray(value)
        with variables.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        for gradient, expected in zip(tape.gradient(y, [v, x]), (4 * value, 4)):
            holds(gradient, expected)


@clause("VAR-24")
def test_a_tape_around_a_loop_and_a_branch(variables, jax, jnp):
    v = variables.Variable(2.0)
    with variables.GradientTape() as tape:
        cube = jax.lax.while_loop(lambda c: c < 5, lambda c: c * v, jnp.asarray(1.0))
        y = jax.lax.cond(cube > 0, lambda: cube * v, lambda: -cube)
    holds(tape.gradient(y, v), 32)


@clause("VAR-25")
def test_numpy_must_be_asked_for(variables):
    v = variables.Variable(3.0)
    with variables.GradientTape() as tape:
        y = v * v
        for value, expected in ((v, 3), (y, 9)):
            assert value.numpy() == expected
            with pytest.raises(TypeError):
                np.asarray(value)
        with tape.stop_recording():
            assert np.asarray(y) == 9
    assert np.asarray(y) == 9


@clause("VAR-26")
def test_from_tree_and_to_tree(variables):
    tree = {"mlp/linear": {"w": np.float32([1.0001])}, "more": [2.0, None]}
    made = variables.from_tree(tree, wrap=variables.create_autocast_variable)
    w, scalar = made["mlp/linear"]["w"], made["more"][0]
    assert (w.name, scalar.name) == ("mlp/linear/w:0", "more/0:0")
    assert isinstance(w, variables.AutoCastVariable)
    assert variables.from_tree(made)["more"][0] is scalar
    with variables.enable_auto_cast_variables("float16"):
        values = variables.to_tree(made)
    w.assign([0.0])
    holds(values["mlp/linear"]["w"], [1.0001])
    assert values["more"][1] is None


@clause("VAR-27")
@pytest.mark.parametrize("jitted", [False, True])
def test_a_tape_differentiates_a_module(variables, hk, jnp, jitted):
    model = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(1)(x).sum()))
    x = jnp.asarray([[1.0, 2.0], [3.0, 4.0]])
    params = variables.from_tree(model.init(0, x))
    with variables.GradientTape() as tape:
        y = (hk.jit(model.apply) if jitted else model.apply)(params, x)
    found = tape.gradient(y, params)["linear"]
    holds(found["w"], [[4], [6]])
    holds(found["b"], [2])


@clause("VAR-27")
def test_entries_are_read_before_getters(variables, hk):
    seen = []

    def getter(next_getter, value, context):
        seen.append(value)
        return next_getter(value)

    @hk.transform_with_state
    def model():
        with variables.enable_auto_cast_variables("float16"), hk.custom_getter(getter, state=True):
            hk.set_state("s", hk.get_parameter("w", []) + hk.get_state("s"))

    params, state = variables.from_tree(
        ({"~": {"w": 1.0}}, {"~": {"s": 2.0}}), variables.create_autocast_variable
    )
    holds(model.apply(params, state, None)[1]["~"]["s"], 3, np.float16)
    assert [(type(x), x.dtype) for x in seen] == [(hk.Array, np.float16)] * 2
    holds(state["~"]["s"], 2)


@clause("VAR-15", "VAR-27")
def test_state_is_set_in_a_loop_and_a_branch(variables, hk):
    def bump(name):
        hk.set_state(name, hk.get_state(name) + 1)

    @hk.transform_with_state
    def model():
        hk.fori_loop(0, 3, lambda *_: bump("looped"), None)
        hk.cond(True, lambda: bump("taken"), lambda: bump("skipped"))

    state = variables.from_tree({"~": {"looped": 0, "skipped": 0, "taken": 0}})
    for apply in (model.apply, hk.jit(model.apply)):
        found = apply({}, state, None)[1]["~"]
        assert {name: int(x) for name, x in found.items()} == {
            "looped": 3,
            "skipped": 0,
            "taken": 1,
        }


@clause("VAR-12")
def test_threads_lose_no_jitted_write(variables, jax, jnp):
    total = variables.Variable(jnp.zeros(50_000))

    @jax.jit
    def add_one():
        total.assign_add(jnp.ones(50_000))

    with ThreadPoolExecutor(4) as pool:
        for job in [pool.submit(contextvars.copy_context().run, add_one) for _ in range(200)]:
            job.result()
    assert_identical(total.numpy(), np.full(50_000, 200, np.float32))


@clause("VAR-26")
def test_from_tree_passes_on_options(variables):
    (v,) = variables.from_tree([0.0], trainable=False, aggregation="mean")
    assert (v.trainable, v.aggregation) == (False, "mean")


@clause("VAR-28")
def test_freezing_after_a_jitted_step(variables, jax):
    v, w = variables.Variable(8.0), variables.Variable(8.0)

    @jax.jit
    def step():
        with variables.GradientTape() as tape:
            loss = v + w
        for variable, gradient in zip([v, w], tape.gradient(loss, [v, w])):
            if gradient is not None:
                variable.assign_sub(gradient)

    for trainable, expected in [(True, [7, 7]), (False, [7, 6]), (True, [6, 5])]:
        v.trainable = trainable
        step()
        assert [float(v), float(w)] == expected


@clause("VAR-28")
def test_constraining_after_a_jitted_step(variables, optax, jax, jnp):
    v, optimizer = variables.Variable(1.0), optax.SGD(1.0)
    step = jax.jit(lambda: optimizer.apply_gradients([(jnp.asarray(1.0), v)]))
    for constraint, expected in [(None, 0), (None, -1), (jnp.abs, 2), (None, 1)]:
        v.constraint = constraint
        step()
        assert float(v) == expected


@clause("VAR-15")
def test_a_loop_shares_no_variable_that_each_step_makes(variables, jax, jnp):
    made = []

    def once(total, _):
        made[:] = made or [variables.Variable(0.0)]
        return total + made[0].assign_add(1.0), None

    holds(jax.lax.scan(once, jnp.asarray(0.0), None, 3)[0], 6)
    each_time = lambda total, _: (total + variables.Variable(0.0).assign_add(1.0), None)
    with pytest.raises(ValueError):
        jax.lax.scan(each_time, jnp.asarray(0.0), None, 3)


@clause("VAR-22")
@pytest.mark.parametrize("method", ["stop_recording", "reset", "watch"])
def test_a_traced_function_cannot_steer_a_tape_outside_it(variables, jax, jnp, method):
    def steer(x):
        if method == "stop_recording":
            with tape.stop_recording():
                return x * x
        return tape.reset() if method == "reset" else tape.watch(x)

    with variables.GradientTape() as tape, pytest.raises(TypeError):
        jax.jit(steer)(jnp.asarray(3.0))


@clause("VAR-18", "GRAD-22")
def test_a_tape_loses_no_work_of_another_thread(variables):
    v, w, u = (variables.Variable(x) for x in (3.0, 5.0, 7.0))
    with variables.GradientTape(persistent=True) as tape, ThreadPoolExecutor(1) as pool:
        y = u * pool.submit(lambda: v * w).result()
        # A thread that only looks on is not disturbed.
        assert pool.submit(lambda: float(v * w)).result() == 15
    holds(tape.gradient(y, u), 15)
    with pytest.raises(TypeError):
        tape.gradient(y, [u, v])


@clause("VAR-18", "GRAD-22")
def test_a_jitted_tape_loses_no_work_of_another_thread(variables, jax):
    v = variables.Variable(3.0)

    def slope(counts):
        with variables.GradientTape() as tape, ThreadPoolExecutor(1) as pool:
            square = pool.submit(lambda: v * v).result()
            y = 2 * v + square if counts else 2 * v
        return tape.gradient(y, v)

    holds(jax.jit(lambda: slope(False))(), 2)
    with pytest.raises(TypeError):
        jax.jit(lambda: slope(True))()
