"""Cases for spec/modules.md."""

import abc
import copy
import dataclasses
import inspect
from typing import Protocol, runtime_checkable

import pytest

from refnn.conformance.clauses import clause


@pytest.fixture(autouse=True)
def context(hk):
    with hk.new_context() as context:
        yield context


@pytest.fixture
def child(hk):
    """Builds a module called `name`, and returns its path."""
    return lambda name="m": hk.Module(name=name).module_name


@pytest.fixture
def Scalar(hk, jnp):
    class Scalar(hk.Module):
        def __call__(self):
            hk.set_state("s", 1)
            return hk.get_parameter("w", [], init=jnp.ones)

    return Scalar


DEFAULT_NAMES = {
    "MLP": "mlp",
    "BatchNorm": "batch_norm",
    "Conv2D": "conv2_d",
    "Conv1DLSTM": "conv1_dlstm",
    "ResNetV2": "res_net_v2",
    "HTTPServer": "http_server",
    "_Priv": "__priv",
    "A_B": "a_b",
}


@clause("MOD-1")
@pytest.mark.parametrize("class_name", DEFAULT_NAMES)
def test_default_names(hk, class_name):
    assert type(class_name, (hk.Module,), {})().module_name == DEFAULT_NAMES[class_name]


@clause("MOD-1")
def test_name_attribute(hk):
    class Named(hk.Module):
        name = "chosen"

    with hk.name_scope("s"):
        modules = [Named(), Named(), Named("given")]
    assert [module.module_name for module in modules] == ["s/chosen", "s/chosen_1", "s/given"]
    assert [module.name for module in modules] == ["chosen", "chosen_1", "given"]


@clause("MOD-2")
@pytest.mark.parametrize(
    ("names", "paths"),
    [
        ("a a b a", "a a_1 b a_2"),
        ("a_3 a a", "a_3 a_4 a_5"),
        ("a_3 a_1 a", "a_3 a_1 a_4"),
        ("a_0 a", "a_0 a_1"),
        ("a a_0", "a a_0"),
        ("a_01 a_01 a_1", "a_01 a_01_1 a_1"),
        ("a_1_2 a_1 a", "a_1_2 a_1 a_2"),
    ],
)
def test_repeated_names_are_numbered(child, names, paths):
    assert [child(name) for name in names.split()] == paths.split()


@clause("MOD-3")
@pytest.mark.parametrize("names", ["a a a_1", "a_7 a_7", "a_0 a_0", "a_5 a_2 a_2"])
def test_a_numbered_name_must_be_unique(child, names):
    *earlier, last = names.split()
    for name in earlier:
        child(name)
    with pytest.raises(ValueError, match="not unique"):
        child(last)


@clause("MOD-4")
@pytest.mark.parametrize("name", ["a/b", "a-b", "a.b", "1a", "", "~", "é"])
def test_invalid_names(child, name):
    with pytest.raises(ValueError):
        child(name)


@clause("MOD-5")
def test_a_path_is_fixed_where_the_module_is_built(hk, jnp, child, Scalar):
    class Outer(hk.Module):
        def __init__(self):
            super().__init__(name="o")
            self.built = Scalar(name="m")

        def __call__(self):
            return [self.built.module_name, child(), self.enc(), self._priv(), self.prop]

        def enc(self):
            self.built()
            hk.get_parameter("own", [], init=jnp.ones)
            return child()

        def _priv(self):
            return child()

        @property
        def prop(self):
            return child()

        @prop.setter
        def prop(self, paths):
            paths.append(child())

    outer = Outer()
    outer.prop = paths = outer()
    assert paths == ["o/~/m", "o/m", "o/~enc/m", "o/~_priv/m", "o/~prop/m", "o/~prop/m"]
    assert hk.get_params() == {"o/~/m": {"w": 1}, "o": {"own": 1}}


@clause("MOD-6")
def test_some_methods_have_no_scope(hk):
    class Mixin:
        def mixed_in(self):
            return hk.current_name()

    class Outer(hk.Module, Mixin):
        static = staticmethod(hk.current_name)

        @classmethod
        def of_class(cls):
            return hk.current_name()

        def __getitem__(self, index):
            return hk.current_name()

    outer = Outer()
    with hk.name_scope("caller"):
        assert {outer.static(), outer.of_class(), outer[0], outer.mixed_in()} == {"caller"}


@clause("MOD-7")
def test_numbering_restarts_with_every_call(hk, child):
    class Base(hk.Module):
        def __init__(self):
            super().__init__(name="o")
            self.first = child()

        def __call__(self):
            return child(), child()

    class Derived(Base):
        def __init__(self):
            super().__init__()
            self.second = child()

    outer = Derived()
    assert (outer.first, outer.second) == ("o/~/m", "o/~/m_1")
    assert outer() == outer() == ("o/m", "o/m_1")


@clause("MOD-8")
def test_name_like(hk, child):
    class Outer(hk.Module):
        @hk.name_like("__call__")
        def __init__(self):
            super().__init__(name="o")
            self.built = child("b")

        @hk.name_like("__call__")
        def moved(self):
            return child()

        @hk.name_like("old")
        def new(self):
            return child()

        def __call__(self):
            return self.built, self.moved(), child(), self.new()

    assert Outer()() == ("o/b", "o/m", "o/m", "o/~old/m")


@clause("MOD-9")
def test_transparent(hk, child):
    class Outer(hk.Module):
        @hk.transparent
        def helper(self):
            return hk.current_name(), child()

        def __call__(self):
            return child(), self.helper()

    outer = Outer(name="o")
    assert outer.helper() == ("~", "m")
    assert outer() == ("o/m", ("o", "o/m_1"))


@clause("MOD-10")
def test_name_scope(hk, child):
    def inside(name, **options):
        with hk.name_scope(name, **options):
            return hk.current_name(), child()

    assert [inside("s"), inside("s"), child("s")] == [("s", "s/m"), ("s_1", "s_1/m"), "s_2"]
    assert [inside("a/b"), inside("a/b")] == [("a/b", "a/b/m"), ("a_1/b", "a_1/b/m")]
    assert inside("z", method_name="foo") == ("z", "z/~foo/m")
    assert inside("y/x", method_name="__init__") == ("y/~/x", "y/~/x/~/m")
    assert hk.current_name() == "~"


@clause("MOD-10")
@pytest.mark.parametrize("name", ["/a", "a/", "a//b", "a-b", ""])
def test_invalid_name_scopes(hk, name):
    with pytest.raises(ValueError):
        hk.name_scope(name)


@clause("MOD-10")
def test_a_name_scope_is_entered_once(hk):
    scope = hk.name_scope("s")
    with scope:
        pass
    with pytest.raises(ValueError), scope:
        pass


@clause("MOD-11")
def test_force_name(hk, child, Scalar):
    forced = hk.force_name("x/~/y")
    first = Scalar(name=forced)
    with hk.name_scope("elsewhere"):
        second = Scalar(name=forced)
        with hk.name_scope(forced):
            assert child() == "x/~/y/m"
    assert (second.module_name, second.name) == ("x/~/y", "y")
    assert first() is second()
    assert [child(hk.force_name("a")), child(hk.force_name("a")), child("a")] == ["a", "a", "a_1"]
    assert [child(hk.force_name("b_3")), child("b")] == ["b_3", "b_4"]


@clause("MOD-12")
@pytest.mark.parametrize("mistake", ["never", "parameter first", "child first"])
def test_the_constructor_must_call_modules(hk, jnp, mistake):
    class Careless(hk.Module):
        def __init__(self):
            if mistake == "parameter first":
                hk.get_parameter("w", [], init=jnp.ones)
            if mistake == "child first":
                hk.Module()
            if mistake != "never":
                super().__init__()

    with pytest.raises(ValueError):
        Careless()


@clause("MOD-13")
def test_dataclasses(hk, child):
    @dataclasses.dataclass
    class Plain(hk.Module):
        size: int

    @dataclasses.dataclass
    class Full(hk.Module):
        size: int
        name: str | None = None

        def __post_init__(self):
            super().__post_init__()
            self.built = child()

    assert (Plain(1).module_name, Plain(2).size) == ("plain", 2)
    assert [Full(1).built, Full(1, "x").built, Full(1, "x").name] == ["full/~/m", "x/~/m", "x_1"]
    assert repr(Full(3)) == "Full(size=3)"


@clause("MOD-14")
def test_abstract_and_protocol_bases(hk):
    @runtime_checkable
    class Sized(Protocol):
        @abc.abstractmethod
        def size(self): ...

    class Abstract(hk.Module, Sized):
        @abc.abstractmethod
        def other(self): ...

    class Half(Abstract):
        def size(self):
            return 1

    class Whole(Half):
        def other(self):
            return 2

    for unfinished in [Abstract, Half]:
        with pytest.raises(TypeError):
            unfinished()
    assert isinstance(Whole(), Sized)
    assert not isinstance(hk.Module(), Sized | Abstract)


@clause("MOD-14")
def test_modules_are_ordinary_classes(hk):
    class Layer(hk.Module):
        def __init__(self, module, *, method=1):
            super().__init__()

        def forward(self, x: int, name=None) -> str:
            """Goes forward."""
            return hk.current_name()

    assert str(inspect.signature(Layer)) == "(module, *, method=1)"
    layer = Layer(module=None, method=2)
    assert str(inspect.signature(layer.forward)) == "(x: int, name=None) -> str"
    assert (layer.forward.__name__, layer.forward.__doc__) == ("forward", "Goes forward.")
    with hk.new_context():
        assert copy.deepcopy(layer).forward(1, name="x") == "layer"


@clause("MOD-15")
def test_a_module_prints_as_its_call(hk):
    class Layer(hk.Module):
        def __init__(self, a=1, b=2, *rest, name=None, **more):
            super().__init__(name)
            self.early = repr(self)

    assert repr(Layer(1, 2)) == "Layer()"
    assert repr(Layer(b=5, a=7)) == "Layer(a=7, b=5)"
    assert repr(Layer(3, 4, 5, z=Layer(0))) == "Layer(a=3, b=4, 5, z=Layer(a=0))"
    assert Layer(name="x").early == "Layer(name='x')"
    long = "x" * 50
    assert repr(Layer(long, long)) == f"Layer(\n    a='{long}',\n    b='{long}',\n)"


@clause("MOD-15")
def test_turning_the_repr_off(hk):
    class Own(hk.Module):
        def __repr__(self):
            return "own"

    class Quiet(hk.Module):
        AUTO_REPR = False

    assert repr(Own()) == "own"
    assert "Quiet object at" in repr(Quiet())
    with hk.config.context(module_auto_repr=False):
        module = hk.Module()
    assert "Module object at" in repr(module)


@clause("MOD-16")
def test_params_dict_and_state_dict(hk, Scalar):
    class Wrapper(hk.Module):
        def __init__(self, inner, name):
            super().__init__(name)
            self.inner = inner

        def __call__(self):
            return self.inner() + Scalar(name="own")()

    Scalar(name="outer_unrelated")()
    shared = Scalar(name="shared")
    shared()
    outer = Wrapper(Wrapper(shared, "middle"), "outer")
    assert outer.params_dict() == {}
    outer()
    assert outer.params_dict() == {"shared/w": 1, "middle/own/w": 1, "outer/own/w": 1}
    assert outer.inner.state_dict() == {"shared/s": 1, "middle/own/s": 1}
    assert shared.params_dict() == {"shared/w": 1}


@clause("MOD-17")
def test_to_module(hk, child):
    @hk.to_module
    def myBlock(x, *, y):
        """A block."""
        return x + y, child()

    assert issubclass(myBlock, hk.Module)
    assert myBlock.__doc__ == "A block."
    assert myBlock()(1, y=2) == (3, "myBlock/m")
    assert myBlock(name="other")(1, y=2) == (3, "other/m")


@clause("MOD-18")
def test_errors_name_the_module(hk, jnp):
    def failure(action):
        inner = hk.to_module(action)
        with hk.new_context(), pytest.raises((TypeError, ValueError)) as caught:
            with hk.name_scope("outer"):
                inner(name="inner")()
        return str(caught.value), getattr(caught.value, "__notes__", [])

    def complain():
        raise ValueError("mine")

    message, notes = failure(lambda: jnp.ones((2, 3)) @ jnp.ones((4, 5)))
    assert (message.count("outer"), message.count("outer/inner"), notes) == (1, 1, [])
    message, [note] = failure(complain)
    assert message == "mine"
    assert "outer/inner" in note
