"""`multi_transform` gives one `init` several `apply` functions, such as an encoder and a decoder.

Each of them builds the whole model afresh, so all agree on its names, and then calls its own part.
"""

from collections.abc import Callable

from refnn import tree
from refnn.core.typing import Function, PyTree
from refnn.modules.abstract_init import eval_shape
from refnn.modules.context import new_context
from refnn.modules.errors import describe
from refnn.modules.pairs import MultiTransformed, MultiTransformedWithState, transform
from refnn.modules.transform import transform_with_state

Builder = Callable[[], tuple[Function, PyTree]]


def multi_transform(f: Builder) -> MultiTransformed:
    """Transform the functions that `f` builds and returns, as `(template, tree_of_functions)`.

    `init` runs the template, which should use every module. `apply` is a tree like the one
    returned. They raise ValueError if there is state.

    >>> import refnn as hk
    >>> def build():
    ...     encode, decode = hk.Linear(2, name="encode"), hk.Linear(5, name="decode")
    ...     return lambda x: decode(encode(x)), {"encode": encode, "decode": decode}
    >>> model = hk.multi_transform(build)
    >>> params = model.init(0, hk.numpy.ones(5))
    >>> model.apply["decode"](params, None, hk.numpy.ones(2)).shape
    (5,)
    """
    return MultiTransformed(*_transform_each(f, transform))


def multi_transform_with_state(f: Builder) -> MultiTransformedWithState:
    """Like `multi_transform`, with the signatures of `transform_with_state`."""
    return MultiTransformedWithState(*_transform_each(f, transform_with_state))


def _transform_each(build: Builder, make_pure: Function) -> tuple[Function, PyTree]:
    def template(*args: object, **kwargs: object) -> object:
        return build()[0](*args, **kwargs)

    def part(i: int) -> Function:
        return lambda *args, **kwargs: tree.leaves(build()[1])[i](*args, **kwargs)

    structure = _structure_of_parts(build)
    applies = [make_pure(part(i)).apply for i in range(structure.num_leaves)]
    return make_pure(template).init, structure.unflatten(applies)


def _structure_of_parts(build: Builder) -> tree.Structure:
    found: list[tree.Structure] = []

    def build_once() -> None:
        with new_context(rng=0):
            pair: object = build()
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not callable(pair[0]):
            raise TypeError(
                f"The function given to multi_transform returns {describe(pair)}. It must return "
                "a pair: a function for `init` to run, and a tree of functions for `apply`."
            )
        found.append(tree.structure(pair[1]))

    eval_shape(build_once)
    return found[0]
