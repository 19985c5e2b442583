import html
import inspect
import re

import pytest

from refnn.conformance.clauses import clause

HOSTILE = '"]; <b>[red]&lt;\x1b[2J\n\\N'


def lines(*expected):
    return "\n".join(expected)


@clause("EXP-1")
def test_the_function_runs_once_with_its_effects(hk, variables):
    count = variables.Variable(0, name="count")
    explanation = hk.explain(lambda by: count.assign_add(by).value())(by=2)
    assert isinstance(explanation, str)
    assert (int(explanation.result), int(count.value())) == (2, 2)


@clause("EXP-1", "EXP-2")
def test_calls_are_a_tree_even_under_jit(hk, jnp):
    model = hk.transform(lambda x: hk.nets.MLP([3], with_bias=False)(x))
    params, apply = model.init(hk.random.PRNGKey(0), jnp.ones((1, 2))), hk.jit(model.apply)
    expected = apply(params, None, jnp.ones((1, 2)))
    explanation = hk.explain(apply)(params, None, jnp.ones((1, 2)))
    assert explanation == lines(
        "mlp: MLP(float32[1,2]) -> float32[1,3]",
        "  mlp/~/linear_0: Linear(float32[1,2]) -> float32[1,3]",
        "    read mlp/~/linear_0/w: float32[2,3]",
    )
    assert jnp.allclose(explanation.result, expected)


@clause("EXP-2")
def test_a_constructor_that_makes_something_is_shown(hk, jnp):
    class Eager(hk.Module):
        def __init__(self):
            super().__init__()
            hk.get_parameter("w", [], init=jnp.ones)

    assert hk.explain(hk.transform(lambda: Eager()).init)(None).splitlines()[:2] == [
        "eager: Eager.__init__() -> None",
        "  make eager/w: float32[]",
    ]


@clause("EXP-2")
def test_a_body_is_shown_once(hk, jnp, variables):
    w = variables.Variable(2.0, name="w")
    explanation = hk.explain(hk.scan)(lambda c, x: (c * w, None), jnp.ones(()), jnp.ones(3))
    assert explanation == "read variable w:0: float32[]  (traced)"
    assert float(explanation.result[0]) == 8


@clause("EXP-3")
def test_a_parameter_passes_creators_and_getters(hk, jnp, quant):
    def outer(next_creator, shape, dtype, init, context):
        return next_creator(shape, jnp.float16, init)

    def inner(next_creator, shape, dtype, init, context):
        return next_creator(shape, dtype, init)

    def widen(next_getter, value, context):
        return next_getter(value.astype(jnp.float32))

    def f():
        with hk.custom_creator(outer), hk.custom_creator(inner), hk.custom_getter(widen):
            with hk.custom_getter(quant.quantize_parameters("ste_sign")):
                hk.get_parameter("w", [2], init=jnp.ones)

    assert hk.explain(hk.transform(f).init)(None) == lines(
        "make ~/w: float16[2]",
        "  creator outer: asked for float32[2], gave float16[2]",
        "    creator inner: float16[2]",
        "      initializer ones: float16[2]",
        "read ~/w: float16[2] -> float32[2]",
        "  getter widen: float16[2] -> float32[2]",
        "    getter QuantizingGetter: float32[2]",
        "      quantizer SteSign: float32[2], to 1 bit",
    )


@clause("EXP-3")
def test_state_passes_setters(hk, jnp):
    def discard(next_setter, value, context):
        return hk.DO_NOT_STORE

    def f():
        with hk.custom_setter(discard):
            hk.set_state("n", jnp.ones(2))

    assert hk.explain(hk.transform_with_state(f).init)(None) == lines(
        "write state ~/n: float32[2] -> DoNotStore", "  setter discard: float32[2] -> DoNotStore"
    )


@clause("EXP-4")
def test_each_view_says_what_it_did(hk, quant, variables):
    cast = variables.create_autocast_variable(variables.Variable([0.5], name="w"))
    w = variables.QuantizedVariable(cast, quant.SteSign())
    with variables.enable_auto_cast_variables("float16"):
        assert hk.explain(w.value)() == lines(
            "read variable w:0: float32[1]",
            "  AutoCastVariable: float32[1] -> float16[1]",
            "  QuantizedVariable: as is",
        )
    with variables.quantized_scope(True):
        assert hk.explain(w.value)().splitlines()[1:] == [
            "  AutoCastVariable: as is",
            "  QuantizedVariable: float32[1], by SteSign, to 1 bit",
        ]


@clause("EXP-5")
def test_the_stack_is_shown_around_each_layer(hk, jnp, tl):
    layer = tl.Serial(tl.Serial(tl.Dup(), tl.Concatenate(), name="Twice"), tl.Swap())
    assert hk.explain(layer)((jnp.ones(1), jnp.arange(3))) == lines(
        "Serial_in2_out2: [float32[1], int32[3]] -> [int32[3], float32[2]]",
        "  Twice: [float32[1] | int32[3]] -> [float32[2] | int32[3]]",
        "    Dup_out2: [float32[1] | int32[3]] -> [float32[1], float32[1] | int32[3]]",
        "    Concatenate_in2: [float32[1], float32[1] | int32[3]] -> [float32[2] | int32[3]]",
        "  Swap_in2_out2: [float32[2], int32[3]] -> [int32[3], float32[2]]",
    )


@clause("EXP-6")
def test_a_failure_has_the_tree_as_a_note(hk):
    class Failing(hk.Module):
        def __call__(self):
            raise KeyError

    with pytest.raises(KeyError) as caught:
        hk.explain(hk.transform(lambda: Failing()()).init)(None)
    assert caught.value.__notes__[-1].endswith("failing: Failing() -> raised")


@clause("EXP-7")
@pytest.mark.parametrize("form", ["function", "pair", "apply"])
def test_a_summary_lists_calls_with_their_holdings(hk, jax, form):
    def f(x):
        return hk.BatchNorm(True, False, 0.9)(hk.nets.MLP([60_000])(x), True)

    pair = hk.transform_with_state(f)
    summary = hk.eval_summary({"function": f, "pair": pair, "apply": pair.apply}[form])
    mlp, linear, norm, mean, _ = summary(jax.ShapeDtypeStruct((4, 60_000), "float32"))
    shapes = {name: x.shape for name, x in mlp.module_details.params.items()}
    assert shapes == {"mlp/~/linear_0/w": (60_000, 60_000), "mlp/~/linear_0/b": (60_000,)}
    assert [d.module.module_name for d in linear.call_stack] == ["mlp/~/linear_0", "mlp"]
    assert (norm.args_spec[1], norm.output_spec.shape) == (True, (4, 60_000))
    assert (len(norm.module_details.state), len(mean.module_details.state)) == (6, 3)


@clause("EXP-7")
def test_a_summary_passes_other_arguments_as_they_are(hk, jnp):
    def f(x, is_training):
        return hk.Linear(2 if is_training else 3)(x)

    (linear,) = hk.eval_summary(f)(jnp.ones((1, 4)), True)
    assert linear.output_spec.shape == (1, 2)


@clause("EXP-7")
def test_a_summary_takes_no_parameters(hk, jnp):
    with pytest.raises(TypeError):
        hk.tabulate(hk.transform(lambda x: x).apply)({}, None, jnp.ones(2))


@clause("EXP-7", "EXP-8")
def test_a_shared_layer_counts_once_and_stays_uninitialized(hk, jnp, tl):
    shared = tl.Dense(3)
    layer = tl.Serial(shared, shared, tl.Dense(2))
    calls = hk.eval_summary(layer)(jnp.ones((1, 3)))
    assert [sum(x.size for x in c.module_details.params.values()) for c in calls] == [20, 12, 12, 8]
    assert hk.tabulate(layer)(jnp.ones((1, 3))).endswith("\n20 parameters in 80 bytes")
    assert shared.weights == ()


@clause("EXP-8")
def test_quantized_parameters_count_at_their_precision(hk, jnp, quant):
    def f(x):
        layer = quant.QuantLinear(4, kernel_quantizer="ste_sign")
        return layer(layer(x))

    table = hk.tabulate(f, columns=["params_size", "params_bits", "params_bytes"])(jnp.ones(4))
    *_, row, _, total = table.splitlines()
    assert row.split() == ["20", "1,", "32", "18"]
    assert total == "20 parameters in 80 bytes, or 18 at their bits"


@clause("EXP-8")
def test_a_quantized_variable_counts_at_its_precision(hk, jnp, quant, tl, variables):
    layer = tl.Dense(8, use_bias=False)
    layer.weights = variables.QuantizedVariable(
        variables.Variable(jnp.ones((2, 8))), quant.SteSign()
    )
    assert hk.tabulate(layer)(jnp.ones(2)).endswith("16 parameters in 64 bytes, or 2 at their bits")


@clause("EXP-8")
def test_lifted_parameters_count_as_they_are_stored(hk, jnp, quant):
    def f(x):
        x = hk.layer_stack(3, name="tower")(
            lambda x: quant.QuantLinear(4, with_bias=False, kernel_quantizer="ste_sign")(x)
        )(x)
        inner = hk.transform(lambda x: hk.Linear(3)(x))
        params = hk.lift(inner.init)(hk.next_rng_key(), x)
        return hk.Linear(5)(inner.apply(params, None, x))  # both are called "linear"

    held = [call.module_details for call in hk.eval_summary(f)(jnp.ones(4))]
    assert [(one.name, sum(x.size for x in one.params.values())) for one in held] == [
        *[("tower", 48), ("quant_linear", 16)],
        *[("lifted", 15), ("linear", 15), ("linear", 20)],
    ]
    table = hk.tabulate(f)(jnp.ones(4))
    assert table.endswith("\n83 parameters in 332 bytes, or 146 at their bits")


@clause("EXP-7", "EXP-8")
def test_the_total_has_parameters_that_belong_to_no_module(hk, jax, jnp):
    model = hk.transform(lambda x: hk.Linear(2)(x * hk.get_parameter("gain", [4], init=jnp.ones)))
    assert hk.tabulate(jax.jit(model.apply))(jnp.ones(4)).endswith("\n14 parameters in 56 bytes")


@clause("EXP-10")
def test_a_function_with_no_nan_in_its_result_makes_none_on_the_way(hk, jnp):
    x = jnp.array([jnp.inf, -jnp.inf])
    with hk.debug_nans():
        assert jnp.allclose(x, x)
        assert jnp.logaddexp(x, x).tolist() == x.tolist()


@clause("EXP-8")
def test_filters_and_unknown_names(hk, jnp):
    f = lambda x: hk.Linear(1)(hk.Flatten()(x))
    assert "flatten" in hk.tabulate(f)(jnp.ones((1, 2)))
    assert "flatten" not in hk.tabulate(f, filters=["has_params"])(jnp.ones((1, 2)))
    for wrong in (dict(columns=["size"]), dict(filters=["params"])):
        with pytest.raises(ValueError):
            hk.tabulate(f, **wrong)


def read_graph(dot):
    """Return each edge as a pair of labels, and for each label the boxes around its last node."""
    labels, places, boxes = {}, {}, []
    for line in map(str.strip, dot.splitlines()[1:-1]):
        if line.startswith("label="):
            boxes.append(line[7:-1])
        elif line == "}":
            boxes.pop()
        elif node := re.match(r'(\w+) \[label="((?:[^"\\]|\\.)*)", ', line):
            labels[node[1]], places[node[2]] = node[2], boxes.copy()
    edges = re.findall(r"^ *(\w+) -> (\w+) ", dot, re.M)
    return {(labels[a], labels[b]) for a, b in edges}, places


@clause("EXP-9")
def test_the_graph_of_modules(hk, jax, jnp):
    def f(x):
        jnp.exp(x)
        return 2 * hk.remat(hk.nets.MLP([1], with_bias=False))(x)

    model, x = hk.transform(f), jnp.ones((1, 2))
    params = model.init(jax.random.PRNGKey(0), x)
    edges, places = read_graph(hk.to_dot(model.apply)(params, None, x))
    assert edges == {
        ("x", "matmul"),
        ("params/mlp/~/linear_0/w", "matmul"),
        ("matmul", "multiply 2"),
        ("multiply 2", "output"),
    }
    assert (places["matmul"], places["multiply 2"]) == (["mlp", "linear_0"], [])


@clause("EXP-9")
def test_the_graph_of_layers_is_repeatable(hk, jnp, tl):
    make = lambda: tl.Serial(tl.Dense(2, use_bias=False), tl.Fn("Sine", jnp.sin))
    dot = hk.to_dot(make())(jnp.ones((1, 2)))
    edges, places = read_graph(dot)
    assert ("matmul", "sin") in edges
    assert (places["matmul"], places["sin"]) == (["Serial", "0:Dense_2"], ["Serial", "1:Sine"])
    assert dot == hk.to_dot(make())(jnp.ones((1, 2)))


WRAPPERS = {
    "plain": lambda hk, f: f,
    "jit": lambda hk, f: hk.jit(f),
    "remat": lambda hk, f: hk.remat(f),
    "vmap": lambda hk, f: lambda x: hk.vmap(f, split_rng=False)(x[None])[0],
    "scan": lambda hk, f: lambda x: hk.scan(lambda c, _: (f(c), None), x, None, length=1)[0],
    "cond": lambda hk, f: lambda x: hk.cond(x < 5, f, lambda x: x, x),
}


@clause("EXP-10")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_first_nan_names_its_line(hk, jnp, wrapper, direction):
    def root(x):
        return 0 * jnp.sqrt(x)

    f, line = WRAPPERS[wrapper](hk, root), inspect.getsourcelines(root)[1] + 1
    run, x, op = (f, -1, "sqrt") if direction == "forward" else (hk.grad(f), 0, "divide")
    assert jnp.isnan(run(jnp.float32(x)))
    with pytest.raises(FloatingPointError) as caught, hk.debug_nans():
        run(jnp.float32(x))
    assert str(caught.value).startswith(f"{op} returned NaN in the {direction} pass of ")
    assert f"test_explaining.py:{line}" in str(caught.value)


@clause("EXP-10")
def test_a_nan_names_its_module_and_an_infinity_passes(hk, jnp):
    model = hk.transform(lambda x: hk.LayerNorm(-1, False, False, eps=0)(x))
    with hk.debug_nans():
        assert jnp.isinf(1 / jnp.zeros(()))
        with pytest.raises(FloatingPointError, match=", in layer_norm"):
            model.apply({}, None, jnp.ones(2))


@clause("EXP-11")
@pytest.mark.parametrize("tool", ["explain", "tabulate"])
def test_names_stay_text(hk, jnp, tl, tool):
    text = getattr(hk, tool)(tl.Serial(tl.Fn(HOSTILE, jnp.sin)))(jnp.ones(1))
    spelled = '"]; <b>[red]&lt;\\x1b[2J\\n\\N'
    assert spelled in text
    assert html.escape(spelled) in text._repr_html_()


@clause("EXP-11")
def test_names_stay_text_in_a_graph(hk, jnp, tl):
    _, places = read_graph(hk.to_dot(tl.Fn(HOSTILE, jnp.sin))(jnp.ones(1)))
    assert places["sin"] == [r"\"]; <b>[red]&amp;lt;\\x1b[2J\\n\\N"]
