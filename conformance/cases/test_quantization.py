"""Cases for spec/quantization.md: quantized variables."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refnn.conformance.cases.fixtures import quantized as quantized
from refnn.conformance.cases.readings import holds
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical


def double(x):
    return 2 * x


@pytest.fixture(autouse=True)
def scope_of_its_own(variables):
    """A framework whose scope outlasts an exception would let one failure spoil other cases."""
    with variables.quantized_scope(False):
        yield


@clause("QUANT-1")
def test_a_view_of_its_latent_variable(variables, quantized):
    v = variables.Variable([1.0], name="v", trainable=False, constraint=abs)
    x = variables.QuantizedVariable.from_variable(v, double)
    assert isinstance(x, variables.Variable)
    assert isinstance(x, variables.QuantizedVariable)
    assert x.latent_variable is v
    assert x.quantizer is double
    for name in ("name", "shape", "dtype", "trainable", "constraint", "aggregation"):
        assert getattr(x, name) == getattr(v, name)
    with variables.quantized_scope(True):
        holds(quantized(3, double), 6, np.int32)


@clause("QUANT-1")
def test_what_cannot_be_wrapped(variables, quantized, jnp):
    with pytest.raises(ValueError):
        variables.QuantizedVariable.from_variable(jnp.asarray(1.0))
    for wrong in ("ste_sign", 1):
        with pytest.raises(ValueError):
            quantized(1.0, wrong)


@clause("QUANT-1")
def test_a_class_is_not_a_quantizer(quantized, quant):
    with pytest.raises(ValueError):
        quantized(1.0, quant.SteSign)


@clause("QUANT-2")
def test_precision(quantized, quant):
    assert [quantized(1.0, quant.SteTern(), p).precision for p in (None, 0, 5)] == [2, 2, 5]
    assert quantized(1.0, double).precision is None
    for wrong in (True, 1.0, "1"):
        with pytest.raises(ValueError):
            quantized(1.0, precision=wrong)


@clause("QUANT-2")
def test_bits_are_positive(quantized):
    with pytest.raises(ValueError):
        quantized(1.0, precision=-1)


@clause("QUANT-2")
@pytest.mark.parametrize("name", ["NoOp", "DoReFa", "FakeQuant"])
def test_the_bits_of_a_quantizer_are_positive(quant, name):
    for wrong in (0, -2, 2.0, True, None):
        with pytest.raises(ValueError):
            getattr(quant, name)(wrong)


@clause("QUANT-2")
def test_repr(variables, quantized, quant):
    head = "<QuantizedVariable 'x:0' shape=() dtype=float32"
    assert repr(quantized(3.0)) == f"{head} numpy=3.0>"
    assert repr(quantized(3.0, double)) == f"{head} quantizer=double numpy=3.0>"
    with variables.quantized_scope(True):
        signed = repr(quantized(3.0, quant.SteSign()))
    assert signed == f"{head} quantizer=SteSign precision=1 numpy=1.0>"


@clause("QUANT-2")
def test_repr_when_mirrored(quantized, distribute):
    with distribute.MirroredStrategy(["/cpu:0"]).scope():
        text = repr(quantized(3.0, precision=1))
    assert (
        text == "<QuantizedDistributedVariable 'x:0' shape=() dtype=float32 precision=1 numpy=3.0>"
    )


@clause("QUANT-3")
def test_the_scope_nests_in_one_thread(variables):
    assert not variables.should_quantize()
    with variables.quantized_scope(True), ThreadPoolExecutor(1) as other:
        with variables.quantized_scope(False):
            assert not variables.should_quantize()
        assert variables.should_quantize()
        assert not other.submit(variables.should_quantize).result()
    assert not variables.should_quantize()


@clause("QUANT-3")
def test_the_scope_ends_with_an_exception(variables):
    with pytest.raises(KeyError), variables.quantized_scope(True):
        raise KeyError
    assert not variables.should_quantize()


@clause("QUANT-4")
@pytest.mark.parametrize(("on", "expected"), [(True, [2, 4]), (False, [1, 2])])
def test_reads(variables, quantized, jnp, on, expected):
    x = quantized([1.0, 2.0], double)
    with variables.quantized_scope(on):
        for read in (x, x.value(), x.read_value(), x + 0, x[:], jnp.asarray(x)):
            holds(read, expected)
        holds(x.sparse_read([0, 1]), expected)
        holds(x.latent_variable, [1, 2])
        holds(quantized([1.0, 2.0], precision=1), [1, 2])


@clause("QUANT-4")
@pytest.mark.parametrize("method", ["__getitem__", "sparse_read", "gather_nd"])
def test_a_selection_is_from_the_whole_quantized(variables, quantized, quant, method):
    x = quantized([[0.5, -2.0], [0.25, 1.0]], quant.MagnitudeAwareSign())
    with variables.quantized_scope(True):
        holds(getattr(x, method)([0] if method == "gather_nd" else 0), [0.375, -1.5])


@clause("QUANT-4")
def test_numpy_sees_the_quantized_value(variables, quantized):
    with variables.quantized_scope(True):
        assert_identical(np.asarray(quantized([1.0, 2.0], double)), np.float32([2, 4]))


@clause("QUANT-4")
def test_the_initial_value_is_quantized(variables, quantized):
    with variables.quantized_scope(True):
        holds(quantized([1.0, 2.0], double).initial_value, [2, 4])


@clause("QUANT-5")
def test_writes(variables, quantized, jnp):
    x = quantized([3.5], double)
    with variables.quantized_scope(True):
        holds(x.assign_add([1.0]), [9])
        holds(x.latent_variable, [4.5])
        x.assign(x)
        holds(x.latent_variable, [9])
        holds(x.scatter_sub(variables.IndexedSlices(jnp.asarray([2.0]), jnp.asarray([0]))), [14])
    holds(x, [7])


@clause("QUANT-6")
@pytest.mark.parametrize(("on", "expected"), [(True, 2), (False, 0)])
def test_a_step_through_the_quantizer(variables, quantized, optax, on, expected):
    x = quantized(1.0, lambda x: -x)
    with variables.quantized_scope(on):
        optax.SGD(1.0).minimize(lambda: x + 1.0, [x])
    holds(x, expected)


@clause("QUANT-7")
@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("mirrored", [False, True], ids=["plain", "mirrored"])
@pytest.mark.parametrize(("cast_first", "tiny"), [(True, 1), (False, -1)])
def test_views_stack(variables, distribute, jax, jnp, jitted, mirrored, cast_first, tiny):
    latent = np.float32([-1e-9, 0.125, -2])
    strategy = distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    with (strategy if mirrored else distribute.get_strategy()).scope():
        x = variables.Variable(latent)
    cast = variables.create_autocast_variable

    def signs(x):
        """Zero counts as positive, and the slope is 2."""
        steps = jnp.sign(jnp.sign(x) + 0.5)
        return jax.lax.stop_gradient(steps) + 2 * (x - jax.lax.stop_gradient(x))

    def sign(v):
        return variables.QuantizedVariable.from_variable(v, signs, precision=1)

    x = sign(cast(x)) if cast_first else cast(sign(x))
    assert x.precision == 1
    assert isinstance(x, distribute.MirroredVariable) == mirrored

    def observe(quantize, dtype):
        def read():
            with (
                variables.quantized_scope(quantize),
                variables.enable_auto_cast_variables(dtype),
                variables.GradientTape() as tape,
            ):
                y = x.value()
            return y, tape.gradient(y, x)

        step = jax.jit(read) if jitted else read
        return [step(), *(strategy.experimental_local_results(strategy.run(step)) * mirrored)]

    for quantize, dtype, expected in [
        (False, np.float32, latent),
        (True, np.float32, [-1, 1, -1]),
        (False, np.float16, latent),
        (True, np.float16, [tiny, 1, -1]),
    ]:
        for y, gradient in observe(quantize, dtype):
            holds(y, expected, dtype)
            holds(gradient, [1 + quantize] * 3)


@clause("QUANT-7")
@pytest.mark.parametrize("cast_first", [True, False])
def test_numpy_skips_the_cast(variables, quant, cast_first):
    def sign(v):
        return variables.QuantizedVariable.from_variable(v, quant.SteSign())

    cast, v = variables.create_autocast_variable, variables.Variable([-1e-9, 0.1])
    x = sign(cast(v)) if cast_first else cast(sign(v))
    with variables.enable_auto_cast_variables(np.float16):
        latent = x.numpy()
        with variables.quantized_scope(True):
            signed = x.numpy()
    assert_identical(latent, np.float32([-1e-9, 0.1]))
    assert_identical(signed, np.float32([-1, 1]))


@clause("QUANT-7")
def test_one_trace_for_each_scope(variables, quantized, jax):
    x, traces = quantized(1.0, double), []
    read = jax.jit(lambda: traces.append(None) or x + 0)
    for on in (True, False, True, False):
        with variables.quantized_scope(on):
            holds(read(), 2 if on else 1)
    assert len(traces) == 2


@clause("QUANT-8")
def test_a_checkpoint_is_latent(variables, quantized, quant, checkpoint, tmp_path):
    x, y = quantized([0.25, -3.0], quant.SteSign()), quantized([0.0, 0.0], quant.SteSign())
    with variables.quantized_scope(True):
        checkpoint.Checkpoint(w=y).restore(checkpoint.Checkpoint(w=x).save(tmp_path / "objects"))
    holds(y, [0.25, -3])


@clause("QUANT-8")
def test_a_saved_tree_is_latent(variables, quantized, quant, checkpoint, tmp_path):
    with variables.quantized_scope(True):
        checkpoint.save(tmp_path / "tree", {"w": quantized([0.25, -3.0], quant.SteSign())})
    holds(checkpoint.load(tmp_path / "tree")["w"], [0.25, -3])


@clause("QUANT-16")
def test_dorefa_on_weights_warns(variables, quantized, quant):
    with pytest.warns(UserWarning, match='mode="weights"'):
        x = quantized([-1.0, 1.0], quant.DoReFa())
    with variables.quantized_scope(True):
        holds(x, [0, 1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*mode=")
        quantized([-1.0, 1.0], quant.DoReFa(mode="weights"))
