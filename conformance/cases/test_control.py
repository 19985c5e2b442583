"""Cases for spec/control.md."""

import numpy as np
import pytest

from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


def f32(values):
    return np.asarray(values, np.float32)


def count(hk, jnp):
    """Add one to the state entry "n", and return what it was."""
    n = hk.get_state("n", [], init=jnp.zeros)
    hk.set_state("n", n + 1)
    return n


def applying(hk, **state):
    """A context like that of `apply`, with the seed 42."""
    return hk.new_context(params={}, state={"~": state} if state else {}, rng=42)


def spare_keys(hk):
    key, spare = hk.maybe_get_rng_sequence_state()
    return [each.tolist() for each in (key, *spare)]


@pytest.fixture
def loops(hk):
    """Ways to run `x = f(x)` three times."""
    return {
        "scan": lambda f, x: hk.scan(lambda x, _: (f(x), None), x, None, 3)[0],
        "fori_loop": lambda f, x: hk.fori_loop(0, 3, lambda _, x: f(x), x),
        "while_loop": lambda f, x: hk.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, f(s[1])), (0, x)
        )[1],
    }


@clause("FLOW-1")
@pytest.mark.parametrize("in_init", [False, True])
def test_scan(hk, jnp, in_init):
    def step(digits, x):
        return 10 * digits + x["digit"], (digits, None)

    xs = {"digit": jnp.arange(1, 4)}
    with hk.new_context() if in_init else applying(hk):
        last, (seen, nothing) = hk.scan(step, 0, xs)
        assert (int(last), seen.tolist(), nothing) == (123, [0, 1, 12], None)
        last, (seen, _) = hk.scan(step, 0, xs, reverse=True, unroll=2)
        assert (int(last), seen.tolist()) == (321, [32, 3, 0])
        assert hk.scan(lambda c, _: (2 * c, c), 1, None, 3)[1].tolist() == [1, 2, 4]


@clause("FLOW-1")
def test_scan_needs_one_length(jax, jnp):
    for xs, length in [((jnp.ones(2), jnp.ones(3)), None), (jnp.ones(2), 3), (None, None)]:
        with pytest.raises(ValueError):
            jax.lax.scan(lambda c, _: (c, None), 0, xs, length)


@clause("FLOW-2")
@pytest.mark.parametrize("loop", ["scan", "fori_loop", "while_loop"])
def test_the_carry_keeps_its_type(hk, jnp, loops, loop):
    x = jnp.ones(2)
    with applying(hk, n=x):
        for change in [lambda x: x.astype(jnp.float16), lambda x: x[:1], lambda x: [x]]:
            with pytest.raises(TypeError):
                loops[loop](change, x)
            with pytest.raises(TypeError):
                loops[loop](lambda _, change=change: hk.set_state("n", change(x)), None)
        half = jnp.asarray(0.5, jnp.float16)
        assert_identical(loops[loop](lambda total: total + half, 0), np.float16(1.5))


@clause("FLOW-2")
@pytest.mark.parametrize("loop", ["scan", "fori_loop", "while_loop"])
def test_a_16_bit_carry_may_widen(hk, jnp, loops, loop):
    start, one = jnp.asarray(2048, jnp.float16), jnp.ones((), jnp.float32)
    with applying(hk, n=start):
        assert_identical(loops[loop](lambda total: total + one, start), np.float32(2051))
        loops[loop](lambda _: hk.set_state("n", hk.get_state("n") + one), None)
        assert_identical(hk.get_state("n"), np.float32(2051))


@clause("FLOW-3")
def test_fori_loop(jax):
    digits = lambda lower, upper: jax.lax.fori_loop(lower, upper, lambda i, n: 10 * n + i, 9)
    for run in [digits, jax.jit(digits)]:
        assert [int(run(*bounds)) for bounds in [(2, 5), (2, 2), (5, 2)]] == [9234, 9, 9]
    with pytest.raises(TypeError):
        digits(0, 2.5)


@clause("FLOW-3")
def test_while_loop(jax, jnp):
    double = lambda x: jax.lax.while_loop(lambda x: x < 100, lambda x: 2 * x, x)
    assert [int(double(3)), int(jax.jit(double)(3)), int(double(100))] == [192, 192, 100]
    assert jax.vmap(double)(jnp.array([3, 60, 101])).tolist() == [192, 120, 101]
    for test in [lambda x: x, lambda x: x < jnp.ones(2), lambda x: (x < 1,)]:
        with pytest.raises(TypeError):
            jax.lax.while_loop(test, lambda x: x - 1, 1)


@clause("FLOW-4")
@pytest.mark.parametrize("batch_size", [None, 0, 1, 2, 5, 9])
def test_map(jax, jnp, batch_size):
    xs = jnp.arange(10).reshape(5, 2), jnp.arange(5)
    ys = jax.lax.map(lambda x: {"y": x[0].sum() * x[1]}, xs, batch_size=batch_size)
    assert ys["y"].tolist() == [0, 5, 18, 39, 68]


@clause("FLOW-5")
def test_cond(hk, jax, jnp):
    choose = lambda pred: jax.lax.cond(pred, jnp.add, jnp.subtract, 5, 3)
    for run in [choose, jax.jit(choose)]:
        assert [int(run(pred)) for pred in [True, False, -2, 0, 0.5]] == [8, 2, 8, 2, 8]
    for pred in [jnp.ones(1, bool), None]:
        with pytest.raises(TypeError):
            choose(pred)
    with hk.new_context():
        assert int(hk.cond(False, jnp.square, jnp.negative, operand=3)) == -3
        older = lambda pred: int(hk.cond(pred, 3, jnp.square, 4, jnp.negative))
        assert [older(True), older(False)] == [9, -4]


@clause("FLOW-5")
def test_switch(jax, jnp):
    choose = lambda i: jax.lax.switch(i, [jnp.add, jnp.subtract, jnp.multiply], 5, 3)
    assert [int(choose(i)) for i in range(-1, 4)] == [8, 8, 2, 15, 15]
    assert jax.vmap(choose)(jnp.arange(-1, 4)).tolist() == [8, 8, 2, 15, 15]
    for index in [1.0, jnp.arange(2)]:
        with pytest.raises(TypeError):
            choose(index)


@clause("FLOW-6")
def test_branches_agree(hk, jnp):
    def with_parameter(x):
        return x + hk.get_parameter("w", [], init=jnp.ones)

    def with_state(x):
        return x + count(hk, jnp)

    others = [lambda x: x[:1], lambda x: x.astype(int), lambda x: (x,), with_parameter, with_state]
    for other in others:
        with hk.new_context(), pytest.raises(TypeError):
            hk.cond(True, lambda x: x, other, jnp.ones(2))


@clause("FLOW-6")
def test_only_the_chosen_branch_writes(hk, jnp):
    branches = [lambda: hk.set_state("a", 1), lambda: hk.set_state("b", 2), lambda: None]
    for index, expected in enumerate([[1, 0], [0, 2], [0, 0]]):
        with applying(hk, a=0, b=0):
            hk.switch(index, branches)
            assert [int(hk.get_state(name)) for name in "ab"] == expected


@clause("FLOW-7")
def test_vmap_axes(jax, jnp):
    x, w = np.arange(6, dtype=np.float32).reshape(2, 3), f32([1, 10])
    assert_identical(jax.vmap(jnp.dot, (-1, None))(x, w), w @ x)
    both = jax.vmap(lambda t: (t["x"] * t["w"], t["w"]), [{"x": 1, "w": None}], (1, None))
    scaled, shared = both({"x": x, "w": w})
    assert_identical(scaled, x * w[:, None])
    assert_identical(shared, w)
    assert_identical(jax.vmap(lambda row, *, by: row * by)(x, by=w), x * w[:, None])
    assert_identical(jax.vmap(lambda w: w, None, axis_size=3)(w), np.stack([w] * 3))


@clause("FLOW-7")
@pytest.mark.parametrize(
    ("in_axes", "out_axes"), [((0, 1), 0), (2, 0), (None, 0), ((0, 0, 0), 0), (0, None), (0, 2)]
)
def test_vmap_axes_must_fit(jax, jnp, in_axes, out_axes):
    with pytest.raises(ValueError):
        jax.vmap(jnp.add, in_axes, out_axes)(jnp.ones((2, 3)), jnp.ones((2, 3)))


@clause("FLOW-8")
def test_rows_share_parameters_state_and_keys(hk, jnp):
    def row(x):
        count(hk, jnp)
        return x * hk.get_parameter("w", [], init=jnp.ones), hk.next_rng_key()

    keys = hk.PRNGSequence(42)
    with hk.new_context(rng=42) as context:
        _, drawn = hk.vmap(row, split_rng=False)(jnp.ones(3))
        assert drawn.tolist() == [next(keys).tolist()] * 3
        assert hk.next_rng_key().tolist() == next(keys).tolist()
        assert (float(hk.get_state("n")), context.collect_params()["~"]["w"].shape) == (1, ())
        with pytest.raises(ValueError):
            hk.vmap(lambda x: hk.set_state("n", x), split_rng=False)(jnp.ones(3))


@clause("FLOW-8")
def test_rows_may_branch_and_loop_on_their_own(hk, jnp):
    def row(x):
        hk.cond(x > 0, lambda: hk.set_state("gain", hk.get_state("gain")), lambda: None)
        x = hk.cond(x > 0, lambda: x * hk.get_state("gain"), lambda: -x)
        return hk.while_loop(lambda x: x < 5, lambda x: x + hk.get_state("gain"), x)

    with applying(hk, gain=jnp.asarray(3.0)):
        assert hk.vmap(row, split_rng=False)(f32([-1, 2])).tolist() == [7, 6]
        with pytest.raises(ValueError):
            draw = lambda x: hk.cond(x > 0, hk.next_rng_key, lambda: jnp.zeros(2, jnp.uint32))
            hk.vmap(draw, split_rng=False)(f32([-1, 2]))


@clause("FLOW-9")
def test_a_key_for_each_row(hk, jnp):
    keys = hk.PRNGSequence(42)
    with hk.new_context(rng=42):
        drawn = hk.vmap(lambda _: hk.next_rng_key(), split_rng=True)(jnp.ones(3))
        assert drawn.tolist() == [next(hk.PRNGSequence(key)).tolist() for key in keys.take(3)]
        assert hk.next_rng_key().tolist() == next(keys).tolist()
        with pytest.raises(ValueError):
            hk.vmap(hk.Linear(1), split_rng=True)(jnp.ones((3, 2)))


@clause("FLOW-10")
@pytest.mark.parametrize("loop", ["scan", "fori_loop", "while_loop"])
def test_state_passes_through_loops(hk, jnp, loops, loop):
    with applying(hk, n=jnp.ones(())):
        assert float(loops[loop](lambda digits: 10 * digits + count(hk, jnp), 0.0)) == 123
        assert float(hk.get_state("n")) == 4


@clause("FLOW-11")
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_the_first_step_of_init_makes_entries(hk, jnp, steps):
    def step(total, x):
        w = hk.get_parameter("w", [], init=lambda *_: x + 5)
        return total + w, count(hk, jnp)

    model = hk.transform_with_state(lambda xs: hk.scan(step, 0.0, xs, reverse=True))
    xs = jnp.arange(1.0, steps + 1)
    params, state = model.init(None, xs)
    assert (float(params["~"]["w"]), float(state["~"]["n"])) == (steps + 5, 0)
    (total, counts), state = model.apply(params, state, None, xs)
    assert (float(total), counts.tolist()[::-1]) == (steps * (steps + 5), list(range(steps)))
    with pytest.raises(TypeError):
        model.apply(params, {}, None, xs)


@clause("FLOW-11")
def test_fori_loop_and_map_initialize_too(hk, jax, jnp):
    def model(steps):
        layer = hk.Linear(2)
        hk.map(hk.Linear(1), jnp.ones((3, 2)))
        hk.set_state("total", hk.fori_loop(1, steps, lambda i, n: 10 * n + i, 0))
        return hk.fori_loop(0, steps, lambda _, x: layer(x), jnp.ones(2))

    init = hk.transform_with_state(model).init
    for params, state in [init(0, 4), jax.jit(init)(0, 4)]:
        assert (sorted(params), int(state["~"]["total"])) == (["linear", "linear_1"], 123)


@clause("FLOW-12")
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(("in_init", "steps"), [(False, 0), (False, 3), (True, 1), (True, 3)])
def test_keys_in_a_loop(hk, size, in_init, steps):
    with hk.config.context(rng_reserve_size=size):
        keys, expected = hk.PRNGSequence(42), []
        if in_init:
            expected.append(next(keys).tolist())
        if steps > 1 or not in_init:
            keys.reserve_up_to_full()
        while len(expected) < steps:
            expected.append(next(keys).tolist())
            keys.reserve_up_to_full()
        with hk.new_context(rng=42) if in_init else applying(hk):
            _, drawn = hk.scan(lambda c, _: (c, hk.next_rng_key()), None, None, steps)
            assert drawn.tolist() == expected
            assert hk.next_rng_keys(5).tolist() == [key.tolist() for key in keys.take(5)]


@clause("FLOW-12")
@pytest.mark.parametrize("draws", [0, 1, 2])
def test_keys_after_a_branch(hk, draws):
    def drawing(n):
        return lambda: len([hk.next_rng_key() for _ in range(n)])

    keys = hk.PRNGSequence(42)
    for _ in range(draws):
        next(keys)
    keys.reserve_up_to_full()
    with applying(hk):
        hk.switch(draws, [drawing(n) for n in range(3)])
        assert hk.next_rng_keys(3).tolist() == [key.tolist() for key in keys.take(3)]


@clause("FLOW-13")
def test_a_body_uses_up_no_names(hk, jnp, loops):
    names = set()

    def build(x):
        names.add(hk.Module(name="m").module_name)
        return x

    with applying(hk):
        hk.Module(name="m")
        for loop in loops.values():
            loop(build, 0)
        hk.cond(True, build, lambda x: build(x), 0)
        hk.vmap(build, split_rng=False)(jnp.ones(2))
        hk.remat(build)(0)
        assert (names, hk.Module(name="m").module_name) == ({"m_1"}, "m_2")
    with hk.new_context():
        hk.map(build, jnp.ones(1))
        assert hk.Module(name="m").module_name == "m_1"


@clause("FLOW-13")
def test_nor_does_a_body_of_lax(hk, jax):
    def build():
        hk.Module(name="m")

    with applying(hk):
        jax.lax.scan(lambda carry, _: (carry, build()), 0, None, 2)
        jax.lax.cond(True, build, build)
        assert hk.Module(name="m").module_name == "m"


@clause("FLOW-14")
@pytest.mark.parametrize("loop", ["scan", "fori_loop"])
def test_a_body_may_build_its_modules(hk, jnp, loops, loop):
    twice = hk.initializers.Constant(2.0)
    model = hk.transform(lambda x: loops[loop](lambda x: hk.Linear(1, w_init=twice)(x), x))
    params = model.init(0, jnp.ones(1))
    assert (list(params), model.apply(params, None, jnp.ones(1)).tolist()) == (["linear"], [8])


@clause("FLOW-15")
def test_what_a_while_loop_may_not_do(hk, jnp):
    for test in [lambda _: hk.next_rng_key()[0] < 0, lambda _: count(hk, jnp) < 0]:
        with applying(hk, n=jnp.ones(())), pytest.raises(ValueError):
            hk.while_loop(test, lambda x: x, 0)
    with hk.new_context(rng=0), pytest.raises(ValueError):
        hk.while_loop(lambda x: x < 3, lambda x: x + 1, 0)


@clause("FLOW-15")
def test_the_body_of_a_while_loop_makes_no_parameter(hk, jax, jnp):
    with hk.new_context(rng=0), pytest.raises(ValueError):
        jax.lax.while_loop(lambda x: x[0] < 0, hk.Linear(1), jnp.ones(1))


def counting_to_three(hk, jnp, while_loop):
    """Return the number of steps. A loop whose test never sees the state stops after nine."""

    def step(steps):
        count(hk, jnp)
        return steps + 1

    return int(while_loop(lambda steps: (hk.get_state("n") < 3) & (steps < 9), step, 0))


@clause("FLOW-16")
def test_while_loop_in_init_sees_the_latest_state(hk, jax, jnp):
    with hk.new_context():
        hk.set_state("n", jnp.zeros(()))
        assert counting_to_three(hk, jnp, jax.lax.while_loop) == 3


@clause("FLOW-16")
def test_while_loop_in_apply_sees_the_latest_state(hk, jnp):
    with applying(hk, n=jnp.zeros(())):
        assert counting_to_three(hk, jnp, hk.while_loop) == 3


@clause("FLOW-16")
def test_while_loop_has_gradients(jax):
    power = lambda x: jax.lax.while_loop(lambda y: y < 20, lambda y: y * x, 1.0)
    for wrap in [lambda f: f, jax.jit]:
        first, second = wrap(jax.grad(power)), wrap(jax.grad(jax.grad(power)))
        assert [float(first(2.0)), float(second(2.0))] == [5 * 2**4, 20 * 2**3]
        assert [float(first(3.0)), float(second(3.0))] == [3 * 3**2, 6 * 3]


@clause("FLOW-17")
def test_gradients_of_a_scan(jax):
    def horner(top, coefficients, x):
        return jax.lax.scan(lambda y, a: (y * x + a, None), top, coefficients)[0]

    for wrap in [lambda f: f, jax.jit]:
        grads = wrap(jax.grad(horner, (0, 1, 2)))(1.0, f32([4, 5, 6]), 2.0)
        assert [g.tolist() for g in grads] == [8, [4, 2, 1], 3 * 4 + 2 * 4 * 2 + 5]
    assert float(jax.grad(jax.grad(horner, 2), 2)(1.0, f32([4, 5, 6]), 2.0)) == 6 * 2 + 2 * 4


@clause("FLOW-17")
def test_what_is_not_used_adds_no_nan(jax, jnp):
    def loop(x):
        step = lambda carry, _: ((2 * carry[0], jnp.sqrt(carry[1])), jnp.sqrt(carry[0]))
        return jax.lax.scan(step, (x, x), None, 3)[0][0]

    branch = lambda x: jax.lax.cond(x > 0, jnp.sqrt, lambda x: 3 * x, x)
    for wrap in [lambda f: f, jax.jit]:
        assert [float(wrap(jax.grad(f))(0.0)) for f in (loop, branch)] == [8, 3]


@clause("FLOW-18")
def test_rules_hold_inside(jax, jnp):
    product = jax.custom_vjp(lambda x, w: x * w)
    product.defvjp(lambda x, w: (x * w, x), lambda x, g: (7 * g, 10 * g * x))
    xs = f32([1, 2, 3])
    for f, expected in [(product, [[7] * 3, 60]), (jax.remat(jnp.multiply), [[2] * 3, 6])]:
        branch = lambda x, w, f=f: jax.lax.cond(x > 0, f, jnp.add, x, w)
        ways = [
            jax.vmap(f, (0, None)),
            jax.vmap(branch, (0, None)),
            lambda xs, w, f=f: jax.lax.map(lambda x: f(x, w), xs),
        ]
        for way in ways:
            total = lambda xs, w, way=way: way(xs, w).sum()
            value, grads = jax.value_and_grad(total, (0, 1))(xs, 2.0)
            assert (float(value), [g.tolist() for g in grads]) == (12, expected)


@clause("FLOW-19")
def test_nothing_to_do(jax, jnp):
    def branch(x, w):
        return jax.lax.cond(x[0] > 0, jnp.dot, lambda x, w: -x @ w, x, w)

    xs, w = jnp.ones((0, 2)), jnp.ones((2, 3))
    ways = [
        lambda xs, w: jax.lax.map(lambda x: x @ w, xs),
        jax.vmap(jnp.dot, (0, None)),
        jax.vmap(branch, (0, None)),
    ]
    for way in ways:
        assert_identical(way(xs, w), np.zeros((0, 3), np.float32))
        grads = jax.grad(lambda xs, w, way=way: way(xs, w).sum(), (0, 1))(xs, w)
        assert_identical(grads[0], np.zeros((0, 2), np.float32))
        assert_identical(grads[1], np.zeros((2, 3), np.float32))
    assert float(jax.grad(lambda x: jax.lax.fori_loop(0, 0, lambda _, x: 5 * x, x))(1.0)) == 1


@clause("FLOW-20")
def test_a_body_that_raises_leaves_nothing_behind(hk, jnp, loops):
    def failing(_):
        count(hk, jnp)
        hk.next_rng_key()
        hk.Module(name="m")
        with hk.name_scope("inner"):
            raise KeyError("from the body")

    ways = [
        *loops.values(),
        lambda f, x: hk.cond(True, f, f, x),
        lambda f, x: hk.vmap(f, split_rng=False)(x),
    ]
    for way in ways:
        with applying(hk, n=jnp.zeros(())):
            with pytest.raises(KeyError):
                way(failing, jnp.ones(2))
            assert (float(hk.get_state("n")), hk.Module(name="m").module_name) == (0, "m")
            assert hk.next_rng_key().tolist() == next(hk.PRNGSequence(42)).tolist()


@clause("FLOW-21")
def test_one_function_for_inside_and_outside(hk, jax, jnp):
    assert hk.vmap(jnp.square)(jnp.arange(3)).tolist() == [0, 1, 4]
    for name in ["scan", "cond", "switch", "fori_loop", "map"]:
        assert getattr(hk, name) is getattr(jax.lax, name)


@clause("FLOW-21")
def test_keys_for_no_rows(hk, jnp):
    with hk.new_context(rng=0):
        assert hk.vmap(lambda _: hk.next_rng_key(), split_rng=True)(jnp.ones(0)).shape == (0, 2)


@clause("FLOW-21")
def test_an_empty_fori_loop_in_init(hk):
    with hk.new_context(rng=0):
        assert int(hk.fori_loop(3, 3, lambda i, x: x + 1, 0)) == 0


@clause("FLOW-22")
def test_a_mistake_is_found_at_once(hk, jax, jnp, loops):
    ways = [
        loops["scan"],
        loops["fori_loop"],
        lambda f, x: jax.lax.while_loop(lambda x: x[0] < 0, f, x),
        lambda f, x: hk.cond(True, lambda x: x, f, x),
    ]
    for way in ways:
        with hk.new_context(rng=0):
            before = spare_keys(hk)
            with pytest.raises(TypeError, match=r"(?s)float32\[2\].*float16\[2\].*'block'"):
                hk.to_module(way)(name="block")(lambda x: x.astype(jnp.float16), jnp.ones(2))
            assert spare_keys(hk) == before


@clause("FLOW-17")
@pytest.mark.parametrize("where", ["output", "row", "carry", "condition", "branch"])
def test_a_value_that_is_only_logged_adds_no_nan(jax, jnp, where):
    def loss(w):
        logged, lax = jnp.sqrt(w), jax.lax  # its derivative at 0 is infinite
        return {
            "output": lambda: lax.scan(lambda c, _: (c + w, logged), 0.0, None, 2)[0],
            "row": lambda: lax.scan(lambda c, _: (c + w, None), 0.0, jnp.stack([logged] * 2))[0],
            "carry": lambda: lax.fori_loop(0, 2, lambda _, c: (c[0] + w, logged), (0.0, 0.0))[0],
            "condition": lambda: lax.fori_loop(0, 2, lambda _, c: c + w * (logged < 1), 0.0),
            "branch": lambda: lax.cond(True, lambda: (2 * w, logged), lambda: (w, logged))[0],
        }[where]()

    assert (jax.grad(loss)(0.0), jax.jit(jax.grad(loss))(0.0)) == (2, 2)


@clause("FLOW-13")
def test_vmap_without_split_rng_uses_up_names(hk, jax, jnp):
    def layer(x):
        return hk.Linear(2)(x)

    def names(vmap):
        return list(hk.transform(lambda x: layer(vmap(layer)(x))).init(0, jnp.eye(2)))

    assert names(jax.vmap) == ["linear", "linear_1"]
    assert names(lambda f: hk.vmap(f, split_rng=False)) == ["linear"]


@clause("FLOW-21")
def test_an_empty_fori_loop_reads_nothing_in_init(hk, jax, jnp):
    x = jnp.ones(1)
    with hk.new_context():
        assert jax.lax.fori_loop(1, 1, lambda i, total: total + x[i], x[0]) == 1


@clause("FLOW-21")
def test_an_empty_fori_loop_makes_its_entries_but_takes_no_step(hk, jnp):
    step = lambda _, total: total + hk.get_parameter("w", [], init=jnp.ones)
    with hk.new_context() as context:
        assert hk.fori_loop(2, 2, step, jnp.zeros([])) == 0
    assert context.collect_params() == {"~": {"w": 1}}


@clause("FLOW-16")
def test_the_first_test_sees_the_carry_in_its_final_dtype(jax, jnp):
    assert jax.lax.while_loop(lambda c: c < 1.0, lambda c: c + jnp.bfloat16(1), 0.999) == 1


@clause("FLOW-1")
def test_the_last_carry_is_as_weak_as_the_body_leaves_it(jax, jnp):
    carry, _ = jax.lax.scan(lambda c, _: (1.0, c), jnp.float32(0), None, 3)
    assert (carry * jnp.float16(1)).dtype == "float16"


@clause("FLOW-20")
def test_a_refused_loop_casts_no_state(hk, jax):
    def body(x):
        hk.set_state("n", hk.get_state("n") * 0.5)
        hk.set_state("new", 1)
        return x

    with hk.new_context():
        hk.set_state("n", 1)
        with pytest.raises((TypeError, ValueError)):
            jax.lax.while_loop(lambda x: x < 0, body, 1)
        assert type(hk.get_state("n")) is int


@clause("FLOW-23")
def test_a_row_raises_no_error_from_a_branch_that_it_did_not_take(jax, jnp):
    table = jnp.asarray(f32([10, 20]))
    look_up = lambda i: jax.lax.cond(i < 2, lambda: table[i], lambda: np.float32(-1))
    choose = lambda i: jax.lax.switch(i, [lambda: table[i], lambda: table[i], lambda: table[i - 7]])
    for wrap in [lambda f: f, jax.jit]:
        assert wrap(jax.vmap(look_up))(np.int32([5, 1, 0, 9])).tolist() == [-1, 20, 10, -1]
        assert wrap(jax.vmap(look_up))(np.int32([5, 9])).tolist() == [-1, -1]
        assert wrap(jax.vmap(choose))(np.int32([8, -1, 1, 7])).tolist() == [20, 20, 20, 10]
        nested = wrap(jax.vmap(jax.vmap(look_up)))(np.int32([[5, 9], [7, 0]]))
        assert nested.tolist() == [[-1, -1], [-1, 10]]


@clause("FLOW-23")
def test_a_row_raises_no_error_from_a_step_that_it_did_not_take(jax, jnp):
    def tail(table, start):
        step = lambda s: (s[0] + 1, s[1] + table[s[0]])
        return jax.lax.while_loop(lambda s: s[0] < 3, step, (start, np.float32(0)))[1]

    tails, table = jax.vmap(tail, (None, 0)), jnp.asarray(f32([1, 2, 4]))
    for wrap in [lambda f: f, jax.jit]:
        assert wrap(tails)(table, np.int32([9, 0, 2])).tolist() == [0, 7, 4]


@clause("FLOW-23")
@pytest.mark.parametrize("kind", ["cond", "while"])
def test_a_row_gets_no_nan_from_what_it_did_not_take(jax, jnp, kind):
    def root(w, x):
        if kind == "cond":
            return jax.lax.cond(x > 2, lambda: w * jnp.sqrt(x), lambda: x)
        return jax.lax.while_loop(lambda y: y > 2, lambda y: w * jnp.sqrt(y), x)

    w, xs = np.float32(0.5), f32([-1, 16, 0, 4])
    total = lambda w, xs: jax.vmap(root, (None, 0))(w, xs).sum()
    for wrap in [lambda f: f, jax.jit]:
        of_w, of_xs = wrap(jax.grad(total, (0, 1)))(w, xs)
        assert (float(of_w), of_xs.tolist()) == (6, [1, 1 / 16, 1, 1 / 8])
        of_w, of_xs = wrap(jax.vmap(jax.grad(root, (0, 1)), (None, 0)))(w, xs)
        assert (of_w.tolist(), of_xs.tolist()) == ([0, 4, 0, 2], [1, 1 / 16, 1, 1 / 8])
        assert float(wrap(jax.jacfwd(total))(w, xs)) == 6


@clause("FLOW-17")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_loop_sums_a_16_bit_gradient_in_float32(jax, jnp, dtype):
    def total(w):
        return jax.lax.scan(lambda y, _: (y + w.astype("float32"), None), f32(0), None, 4096)[0]

    assert_identical(jax.grad(total)(jnp.ones((), dtype)), np.asarray(4096, jnp.dtype(dtype)))
