import dataclasses

import numpy as np
import pytest

from refnn import backends, use_backend
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_identical

pytestmark = pytest.mark.usefixtures("backend")  # so they are not given to an adapter


@dataclasses.dataclass
class Sealed:
    """A buffer with no shape, dtype or arithmetic of its own."""

    contents: np.ndarray


class Spy(backends.Backend):
    """Has the given NumPy kernels and no others, and notes when they run."""

    name = "spy"

    def __init__(self, **kernels):
        self.kernels, self.calls = kernels, []

    def from_host(self, array):
        return Sealed(array)

    def to_host(self, buffer):
        return np.asarray(buffer.contents)

    def kernel(self, op):
        def run(*buffers):
            self.calls.append(op)
            return Sealed(self.kernels[op](*map(self.to_host, buffers)))

        return run if op in self.kernels else None


both_ways = pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])


@clause("BACK-1")
def test_the_chosen_backend_computes(jnp):
    with use_backend(Spy(negative=np.square)):
        inside = -jnp.asarray(3)
    assert (inside, -jnp.asarray(3)) == (9, -3)


@clause("BACK-1")
def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="reference, cpu"), use_backend("cpuu"):
        pass


@clause("BACK-2")
@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float64"])
def test_an_array_moves_there_and_back(jnp, dtype):
    x = jnp.asarray([[0, 1, 1]], dtype)
    with use_backend(Spy()):
        y = x.T
    assert_identical(jnp.concatenate([y.T, x]), np.array([[0, 1, 1]] * 2, x.dtype))


@clause("BACK-2")
def test_a_backend_may_take_a_buffer_without_the_host(jnp):
    class Neighbour(Spy):
        def receive(self, buffer, source):
            self.calls.append(source)
            return buffer

    with use_backend(first := Spy()):
        x = jnp.asarray(3)
    with use_backend(second := Neighbour()):
        assert [int(-x), int(-x)] == [-3, -3]
    assert second.calls == [first]


@clause("BACK-3", "BACK-5")
@both_ways
def test_one_kernel_is_enough_to_differentiate(jax, jnp, traced):
    f = jax.grad(lambda w: jax.nn.relu(jnp.asarray([[1.0, 2.0], [-3.0, 0.0]]) @ w).sum())
    with use_backend(spy := Spy(matmul=np.matmul)):
        assert (jax.jit(f) if traced else f)(jnp.ones((2, 1))).tolist() == [[1], [2]]
    assert spy.calls == ["matmul", "matmul"]


@clause("BACK-4")
@both_ways
@pytest.mark.parametrize(
    ("fused", "calls"), [({}, ["where"]), ({"relu": np.abs}, ["relu"])], ids=["defined", "fused"]
)
def test_a_composite_runs_as_its_kernel_or_its_definition(jax, jnp, traced, fused, calls):
    with use_backend(spy := Spy(where=np.where, **fused)):
        assert (jax.jit(jax.nn.relu) if traced else jax.nn.relu)(jnp.asarray(2.0)) == 2
    assert spy.calls == calls


@clause("BACK-6")
def test_jit_follows_the_backend(jax):
    f = jax.jit(lambda x: -x)
    assert f(3) == -3
    with use_backend(Spy(negative=np.square)):
        assert f(3) == 9
    assert f(3) == -3


@clause("BACK-7")
def test_finding_a_backend(monkeypatch):
    monkeypatch.setattr("refnn.backends.registry.REGISTERED", {})  # there is no way to unregister
    backends.register(spy := Spy())
    assert "spy" in backends.names()
    assert backends.get("spy") is spy
    assert isinstance(backends.get(f"{__name__}:Spy"), Spy)
    spy.name = "reference"
    with pytest.raises(ValueError):
        backends.register(spy)
    with pytest.raises(RuntimeError) as caught:
        backends.get(f"{__name__}:Absent")
    assert caught.type is backends.BackendUnavailableError


@clause("BACK-6")
@pytest.mark.parametrize("transform", ["jit", "remat", "vmap", "loop"])
def test_a_traced_function_may_choose_a_backend(jax, jnp, transform):
    def f(x):
        with use_backend(Spy(negative=np.square)):
            y = -(x + 1)
        return y + -(x + 1)

    loop = lambda f: jax.jit(lambda x: jax.lax.fori_loop(0, 1, lambda _, x: f(x), x))
    transformed = (loop if transform == "loop" else getattr(jax, transform))(f)
    assert transformed(jnp.asarray([2, 4])).tolist() == [6, 20]


WRONG = {
    "shape": lambda x: x[:1],
    "dtype": lambda x: x.astype("float16"),
    "count": lambda x: (x, x),
}


@clause("BACK-8")
@pytest.mark.parametrize("how", ["eager", "jit", "loop"])
@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_kernel_is_named(jax, jnp, backend, wrong, how):
    class Faulty(type(backend)):
        def kernel(self, op):
            return self.wrong if op == "tanh" else super().kernel(op)

        def wrong(self, x):
            y = WRONG[wrong](self.to_host(x))
            return (x, x) if type(y) is tuple else self.from_host(y)

    f = lambda x: jnp.tanh(x) + x
    loop = lambda x: jax.lax.fori_loop(0, 2, lambda _, x: f(x), x)
    with use_backend(Faulty()), pytest.raises(TypeError, match="kernel for 'tanh'"):
        {"eager": f, "jit": jax.jit(f), "loop": jax.jit(loop)}[how](jnp.ones(3))


@clause("BACK-8")
@both_ways
@pytest.mark.parametrize("wrong", ["shape", "dtype"])
def test_a_wrong_kernel_is_named_although_its_buffers_are_opaque(jax, jnp, wrong, traced):
    f = lambda x: jnp.cos(x) + x
    with use_backend(Spy(cos=WRONG[wrong])), pytest.raises(TypeError, match="kernel for 'cos'"):
        (jax.jit(f) if traced else f)(jnp.ones(3))
