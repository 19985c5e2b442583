"""A multilayer perceptron: affine maps with a nonlinearity between each and the next."""

from collections.abc import Callable, Iterable

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer
from refnn.layers.basic import Linear, dropout
from refnn.modules.module import Module
from refnn.modules.sequence import PRNGSequence


class MLP(Module):
    """A `Linear` for each of `output_sizes`, from `[..., n]` to `[..., output_sizes[-1]]`.

    `activation` follows every layer but the last, and the last too if `activate_final`.

    >>> import refnn as hk
    >>> model = hk.transform(lambda x: hk.nets.MLP([300, 10])(x))
    >>> list(model.init(hk.random.PRNGKey(0), jnp.ones([1, 784])))
    ['mlp/~/linear_0', 'mlp/~/linear_1']
    """

    def __init__(
        self,
        output_sizes: Iterable[int],
        w_init: Initializer | None = None,
        b_init: Initializer | None = None,
        with_bias: bool = True,
        activation: Callable[[Array], Array] = nn.relu,
        activate_final: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if b_init is not None and not with_bias:
            raise ValueError("`b_init` has nothing to initialize. Drop it, or keep the biases.")
        self.w_init, self.b_init, self.with_bias = w_init, b_init, with_bias
        self.activation, self.activate_final = activation, activate_final
        self.layers = tuple(
            Linear(size, with_bias, w_init, b_init, name=f"linear_{number}")
            for number, size in enumerate(output_sizes)
        )
        self.output_size = self.layers[-1].output_size if self.layers else None

    def __call__(
        self, inputs: ArrayLike, dropout_rate: float | None = None, rng: Array | int | None = None
    ) -> Array:
        """Run the layers. Given `dropout_rate` and `rng`, dropout comes before each activation.

        One of those two without the other raises ValueError.
        """
        if (dropout_rate is None) != (rng is None):
            raise ValueError(
                "`dropout_rate` and `rng` go together. Pass both, as in "
                "`mlp(x, 0.1, refnn.next_rng_key())`, or neither."
            )
        keys = None if rng is None else PRNGSequence(rng)
        x = jnp.asarray(inputs)
        for depth, layer in enumerate(self.layers, start=1):
            x = layer(x)
            if depth < len(self.layers) or self.activate_final:
                if keys is not None and dropout_rate is not None:
                    x = dropout(next(keys), dropout_rate, x)
                x = self.activation(x)
        return x

    def reverse(self, activate_final: bool | None = None, name: str | None = None) -> "MLP":
        """Return a new MLP that goes back through the same sizes, with parameters of its own.

        Raises ValueError until this one has been called, which is how it learns its input size.
        """
        sizes = [layer.input_size for layer in self.layers if layer.input_size is not None]
        if len(sizes) < len(self.layers):
            raise ValueError("This MLP doesn't know its input size yet. Call it, then reverse it.")
        return MLP(
            tuple(reversed(sizes)),
            self.w_init,
            self.b_init,
            self.with_bias,
            self.activation,
            self.activate_final if activate_final is None else activate_final,
            f"{self.name}_reversed" if name is None else name,
        )
